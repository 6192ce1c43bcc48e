//! Answers the client's requests. The port is public, so nothing happens without the run's token.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::job::stop_process;
use super::life::{Agent, Exec, Memory, Task};
use super::machine::Reach;
use super::state::State;
use crate::protocol::{
    self, ARM_LIMIT, Check, DecodeError, Job, LONG_POLL, Limits, LinkError, Progress, Request,
    Saving, Secrets, Status, TunnelOp, compression, log,
};
use crate::transfer::{LARGEST_BATCH, TransferError, rate};

use crate::util::http::header;
use crate::util::time::secs;
use crate::util::{Time, debug_log, http as net, lock, server, sha256_hex};

/// The body of a reply with its checksum, or the reason for refusing the request.
type Answer = Result<(Bytes, String), String>;

fn answer(message: &impl Serialize) -> Answer {
    Ok(protocol::encode(message, &[]))
}

fn reply(status: u16, checksum: &str, body: impl Into<Bytes>) -> net::Response {
    let version = protocol::VERSION.to_string();
    net::response(
        status,
        &[
            (protocol::AGENT_HEADER, &version),
            (protocol::CHECKSUM_HEADER, checksum),
            ("cache-control", "no-store"),
        ],
        body,
    )
}

impl Agent {
    pub async fn listen(self: Arc<Self>, listener: TcpListener, tls: Option<TlsAcceptor>) {
        server::serve(listener, tls, move |request: http::Request<Body>| {
            let agent = self.clone();
            async move {
                // Checked before the body is read, so that a stranger cannot fill our memory.
                let response = match agent.refusal(request.headers()) {
                    Some(refusal) => refusal,
                    None => match server::buffered(request).await {
                        Some(request) => {
                            compression::serve(request, |plain| agent.handle(plain)).await
                        }
                        None => reply(413, "", "the body is too large or incomplete"),
                    },
                };
                response.map(Body::from)
            }
        })
        .await;
    }

    fn refusal(&self, headers: &http::HeaderMap) -> Option<net::Response> {
        let token = header(headers, protocol::TOKEN_HEADER);
        (token.map(sha256_hex).as_ref() != Some(&self.token_sha256))
            .then(|| reply(401, "", "the token is wrong"))
    }

    pub async fn handle(&self, request: net::Request) -> net::Response {
        if let Some(refusal) = self.refusal(request.headers()) {
            return refusal;
        }
        lock(&self.memory).last_contact = self.clock.now();
        let checksum = header(request.headers(), protocol::CHECKSUM_HEADER);
        match protocol::decode(request.body(), checksum) {
            Ok((request, payload)) => {
                match self.perform(request, payload, checksum.unwrap_or_default()).await {
                    Ok((body, checksum)) => reply(200, &checksum, body),
                    Err(refusal) => {
                        // A port may be tried so often that those lines would push all others out of the log.
                        if let LinkError::Refused(why) = LinkError::from_refusal(&refusal) {
                            tracing::warn!("refused a request: {why}");
                        }
                        reply(409, "", refusal)
                    }
                }
            }
            Err(damaged @ DecodeError::Checksum) => reply(503, "", damaged.to_string()),
            Err(unknown) => reply(400, "", unknown.to_string()),
        }
    }

    async fn perform(&self, request: Request, payload: Bytes, checksum: &str) -> Answer {
        match request {
            Request::Status { seen, log_offset, debug_from, log_chunk } => {
                self.status(seen, log_offset, log_chunk.unwrap_or(log::CHUNK), debug_from).await
            }
            Request::Arm { now, limits } => self.arm(now, limits),
            Request::Configure { job, secrets } => self.configure(*job, *secrets),
            Request::Check(check) => self.observe(check).await,
            Request::Tune(tuning) => {
                self.machine
                    .tune(&self.state().spec, tuning)
                    .map_err(|error| format!("the disk cannot be written: {error}"))?;
                answer(&())
            }
            Request::Gpus => answer(&lock(&self.memory).watch.latest),
            Request::Tunnel(step) => self.tunnel(step, &payload).await,
            Request::Stream { id, op } => self
                .stream(&id, op, &payload)
                .await
                .map(|(reply, data)| protocol::encode(&reply, &data)),
            Request::Trial => self.start_once(Task::Trial, |state| &mut state.trial),
            Request::Release { run } if run == self.state().spec.run => {
                self.start_once(Task::Job, |state| &mut state.job)
            }
            Request::Release { .. } => Err("the pod belongs to another run".into()),
            Request::Stop => {
                let _ = self.change(|memory| memory.state.stop_requested = true);
                answer(&())
            }
            Request::End => answer(&self.terminator.terminate_pod().await),
            Request::EndBy(method) => answer(&self.terminator.terminate_pod_by(method).await),
            Request::Prune(kept) => self.prune(&kept),
            Request::Setup(step) => answer(&self.machine.record_setup(step)),
            Request::Sample(len) => {
                Ok(protocol::encode(&(), &rate::sample(len.min(LARGEST_BATCH))))
            }
            Request::Pace(pace) => {
                lock(&self.memory).plan.pace = pace;
                answer(&())
            }
            Request::Exec { id, argv, offset, is_logged } => {
                self.exec(id, &argv, offset, is_logged).await
            }
            Request::Fetch { what, waits } => answer(&self.fetch(what, waits).await),
            Request::EndExec { id } => self.stop_exec(&id).await,
            on_files => self.perform_on_files(on_files, payload, checksum).await,
        }
    }

    async fn perform_on_files(&self, request: Request, payload: Bytes, checksum: &str) -> Answer {
        let files = match (&request, &lock(&self.memory).state.spec) {
            (Request::WriteBack(_) | Request::CommitBack(_), job) => {
                self.machine.checkpoint_places(job)
            }
            (_, job) => self.machine.files(job),
        };
        let slow = &self.slow_calls;
        if matches!(request, Request::Write(_)) {
            self.mark_busy();
        }
        match request {
            Request::List(patterns) => answer(&files.list(&patterns).await),
            Request::ListExcept(patterns) => answer(&files.list_except(&patterns).await),
            Request::BeingWritten(patterns) => answer(&files.being_written(&patterns).await),
            Request::Read(pieces) => match files.read(&pieces).await {
                Ok(data) => Ok(protocol::encode(&Ok::<(), TransferError>(()), &data)),
                Err(error) => answer(&Err::<(), _>(error)),
            },
            Request::Write(pieces) | Request::WriteBack(pieces) => {
                answer(&files.write(&pieces, payload).await)
            }
            Request::Holds(entries) => {
                answer(&slow.answer(checksum, async move { files.holds(&entries).await }).await)
            }
            Request::Digests(entries) => {
                answer(&slow.answer(checksum, async move { files.digests(&entries).await }).await)
            }
            Request::Commit(entries) | Request::CommitBack(entries) => {
                answer(&slow.answer(checksum, async move { files.commit(&entries).await }).await)
            }
            Request::Duplicate(twins) => {
                answer(&slow.answer(checksum, async move { files.duplicate(&twins).await }).await)
            }
            Request::Replace { from, files: replacements } => {
                self.mark_busy();
                answer(
                    &slow
                        .answer(checksum, async move { files.replace(&from, &replacements).await })
                        .await,
                )
            }
            Request::Snapshot(entries) => {
                let take = async move {
                    files.snapshot(&entries).await;
                    Ok(())
                };
                answer(&slow.answer(checksum, take).await)
            }
            _ => Err(DecodeError::Unknown.to_string()),
        }
    }

    fn arm(&self, now: Option<Time>, limits: Limits) -> Answer {
        if let Some(now) = now
            && !self.clock.is_checked()
        {
            self.clock.correct(now, ARM_LIMIT);
        }
        // The bootstrap's timer reads the deadline from the disk, so the write must succeed.
        let _ = self.change(|memory| {
            let old = memory.state.limits.replace(limits);
            if old.and_then(|old| old.traffic) != limits.traffic {
                memory.meter.start_over();
            }
        });
        self.machine
            .remember_deadline(&lock(&self.memory).state)
            .map_err(|error| format!("the deadline could not be written: {error}"))?;
        answer(&())
    }

    async fn tunnel(&self, step: TunnelOp, payload: &[u8]) -> Answer {
        let port = self.state().spec.port.ok_or("the job has no port")?;
        let describe = |error: io::Error| match error.kind() {
            io::ErrorKind::ConnectionRefused => LinkError::NotListening(port).to_string(),
            _ => format!("port {port}: {error}"),
        };
        let (is_closed, data) =
            self.tunnels.perform(step, port, payload).await.map_err(describe)?;
        if !(data.is_empty() && payload.is_empty()) {
            self.mark_busy();
        }
        Ok(protocol::encode(&is_closed, &data))
    }

    fn prune(&self, kept: &[String]) -> Answer {
        if self.state().job != Progress::NotStarted {
            return Err("the job has already started".into());
        }
        self.machine
            .prune(kept)
            .map_err(|error| format!("the job's folder could not be cleared: {error}"))?;
        answer(&())
    }

    async fn stop_exec(&self, id: &str) -> Answer {
        let exec = lock(&self.memory).execs.remove(id);
        if let Some(exec) = exec {
            stop_process(&*exec.process, secs(2)).await;
        }
        answer(&())
    }

    async fn status(
        &self,
        seen: Option<u64>,
        log_offset: Option<u64>,
        log_chunk: u64,
        debug_from: Option<u64>,
    ) -> Answer {
        let log = lock(&self.memory).log.clone();
        let mut revisions = self.revision.subscribe();
        let news = async {
            tokio::select! {
                biased;
                _ = revisions.wait_for(|revision| Some(*revision) != seen) => {}
                () = log.grown_past(log_offset.unwrap_or(u64::MAX)) => {}
            }
        };
        let _ = timeout(LONG_POLL, news).await;
        let memory = lock(&self.memory);
        let status = Status {
            revision: *self.revision.borrow(),
            simulated: self.machine.is_simulated(),
            is_configured: memory.secrets.is_some(),
            own_key_works: memory.own_key_works,
            trial: memory.state.trial,
            job: memory.state.job,
            saving: memory.state.saving.clone(),
            log_size: memory.log.size(),
            node: super::nodes::name_of_this_node(),
            usage: memory.watch.usage.clone(),
            findings: memory.watch.findings.clone(),
            debug: debug_from.map(debug_log::lines_from),
            wants_pace: memory.plan.wants_pace,
            traffic: memory.meter.reading,
        };
        Ok(protocol::encode(
            &status,
            &log_offset.map(|offset| memory.log.read_up_to(offset, log_chunk)).unwrap_or_default(),
        ))
    }

    fn configure(&self, job: Job, secrets: Secrets) -> Answer {
        let state = self.state();
        let is_new_run = state.spec.run != job.run;
        if is_new_run && [state.trial, state.job].contains(&Progress::Running) {
            return Err("another run's job is still running".into());
        }
        secrets.mask_in_debug_log();
        for (name, value) in &job.env {
            if debug_log::looks_secret(name) {
                debug_log::mask(value);
            }
        }
        if is_new_run && !state.spec.run.is_empty() {
            debug_log::clear();
        }
        tracing::info!("configured for run {}, attempt {}", job.run, job.attempt);
        let _ = self.change(|memory| {
            memory.secrets = Some(secrets);
            if is_new_run {
                memory.log = self.machine.log(&job.run);
                memory.checks.clear();
                memory.fetches.clear();
                memory.watch = Default::default();
                memory.plan = Default::default();
                let saving = if job.store.is_some() { Saving::Pending } else { Saving::Nowhere };
                memory.state = State {
                    limits: memory.state.limits,
                    traffic: memory.state.traffic,
                    spec: job,
                    saving,
                    ..State::default()
                };
            }
        });
        answer(&())
    }

    async fn observe(&self, check: Check) -> Answer {
        lock(&self.memory).checks.entry(check).or_insert_with(|| {
            let _ = self.tasks.send(Task::Check(check));
            None
        });
        let result = |memory: &Memory| memory.checks.get(&check).cloned().flatten();
        answer(&timeout(LONG_POLL, self.until(result)).await.ok())
    }

    /// Starts the trial or the job. That is saved to disk first, so that no restart can run it twice.
    fn start_once(&self, task: Task, progress: fn(&mut State) -> &mut Progress) -> Answer {
        let mut memory = lock(&self.memory);
        let mut state = memory.state.clone();
        if *progress(&mut state) == Progress::NotStarted {
            if memory.secrets.is_none() || state.limits.is_none() {
                return Err("the container was restarted before the job started".into());
            }
            *progress(&mut state) = Progress::Running;
            self.machine
                .remember(&state)
                .map_err(|error| format!("the disk cannot be written: {error}"))?;
            state.log_changes(&memory.state);
            memory.state = state;
            self.revision.send_modify(|revision| *revision += 1);
            let _ = self.tasks.send(task);
        }
        answer(&())
    }

    async fn exec(&self, id: String, argv: &[String], offset: u64, is_logged: bool) -> Answer {
        let exec = {
            let mut memory = lock(&self.memory);
            if !memory.execs.contains_key(&id) {
                let output = match is_logged {
                    true => memory.log.clone(),
                    false => self.machine.exec_output(&sha256_hex(&id)),
                };
                let secrets = memory.secrets.clone().unwrap_or_default();
                let started = self.machine.start(
                    argv,
                    &memory.state.spec,
                    &secrets,
                    output.clone(),
                    Reach::Group,
                );
                let process = started
                    .map_err(|error| format!("the command could not be started: {error}"))?;
                if memory.state.spec.is_dev {
                    memory.busy_at = self.clock.now();
                }
                memory.execs.insert(id.clone(), Arc::new(Exec { process, output }));
            }
            memory.execs[&id].clone()
        };
        let news = async {
            tokio::select! {
                biased;
                () = exec.output.grown_past(offset) => None,
                code = exec.process.exited() => {
                    stop_process(&*exec.process, secs(1)).await;
                    exec.output.flush();
                    Some(code)
                }
            }
        };
        let exit_code = timeout(LONG_POLL, news).await.ok().flatten();
        let output = exec.output.read(offset);
        Ok(protocol::encode(&exit_code.filter(|_| output.is_empty()), &output))
    }
}
