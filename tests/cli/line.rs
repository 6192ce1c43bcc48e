//! A slow link in front of a loopback port: a TCP relay with delay, a rate limit each way, and resets.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use crate::harness::World;

#[derive(Clone, Copy)]
pub struct Shape {
    pub round_trip: Duration,
    pub up_mbit: f64,
    pub down_mbit: f64,
    /// The mean number of megabytes between resets. Infinite for none.
    pub reset_every_mb: f64,
}

impl Shape {
    /// Uploads are quick, since a debug build of the agent is large.
    pub fn down(mbit: f64) -> Self {
        Self {
            round_trip: Duration::from_millis(150),
            up_mbit: 400.0,
            down_mbit: mbit,
            reset_every_mb: f64::INFINITY,
        }
    }

    pub fn with_resets() -> Self {
        Self { reset_every_mb: 8.0, ..Self::down(100.0) }
    }
}

/// One direction. All connections share its queue.
struct Way {
    mbit: f64,
    free_at: Mutex<Instant>,
    bytes: AtomicU64,
}

pub struct Line {
    shape: Shape,
    up: Way,
    down: Way,
    random: Mutex<fastrand::Rng>,
    pub resets: AtomicU64,
    /// While this is set, every connection breaks as soon as it is used.
    pub is_cut: AtomicBool,
}

impl Line {
    /// Returns the line, and the `http://HOST:PORT` that leads through it to `origin`.
    pub fn start(origin: &str, shape: Shape) -> (Arc<Self>, String) {
        let way =
            |mbit| Way { mbit, free_at: Mutex::new(Instant::now()), bytes: AtomicU64::new(0) };
        let random = Mutex::new(fastrand::Rng::with_seed(1));
        let line = Arc::new(Self {
            shape,
            up: way(shape.up_mbit),
            down: way(shape.down_mbit),
            random,
            resets: AtomicU64::new(0),
            is_cut: AtomicBool::new(false),
        });
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let target = origin.trim_start_matches("http://").to_owned();
        let relay = line.clone();
        spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else { continue };
                for (from, to, is_up) in [(&near, &far, true), (&far, &near, false)] {
                    let (line, from, to) =
                        (relay.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
                    spawn(move || line.carry(from, to, is_up));
                }
            }
        });
        (line, url)
    }

    pub fn uploaded(&self) -> u64 {
        self.up.bytes.load(Ordering::Relaxed)
    }

    pub fn downloaded(&self) -> u64 {
        self.down.bytes.load(Ordering::Relaxed)
    }

    fn carry(&self, mut from: TcpStream, mut to: TcpStream, is_up: bool) {
        let way = if is_up { &self.up } else { &self.down };
        let _ = to.set_nodelay(true);
        let (sender, on_the_way) = mpsc::channel::<(Instant, Vec<u8>)>();
        spawn(move || {
            for (arrives, data) in on_the_way {
                sleep(arrives.saturating_duration_since(Instant::now()));
                if to.write_all(&data).is_err() {
                    break;
                }
            }
            let _ = to.shutdown(Shutdown::Both);
        });
        let mut buffer = vec![0; 64 << 10];
        while let Ok(read @ 1..) = from.read(&mut buffer) {
            if self.is_cut.load(Ordering::Relaxed)
                || self.random.lock().unwrap().f64() < read as f64 / 1e6 / self.shape.reset_every_mb
            {
                self.resets.fetch_add(1, Ordering::Relaxed);
                break;
            }
            let sent = {
                let mut free_at = way.free_at.lock().unwrap();
                *free_at = Instant::now().max(*free_at)
                    + Duration::from_secs_f64(read as f64 * 8e-6 / way.mbit);
                *free_at
            };
            way.bytes.fetch_add(read as u64, Ordering::Relaxed);
            if sender.send((sent + self.shape.round_trip / 2, buffer[..read].to_vec())).is_err() {
                break;
            }
            sleep(sent.saturating_duration_since(Instant::now() + Duration::from_millis(20)));
        }
        let _ = from.shutdown(Shutdown::Both);
    }
}

impl World {
    /// Puts a line between this machine and the pods.
    pub fn slow_down(&mut self, shape: Shape) -> Arc<Line> {
        let api = self.get("GPUDEPLOY_RUNPOD_URL").to_owned();
        let (line, url) = Line::start(&api, shape);
        let proxy = self.get("GPUDEPLOY_RUNPOD_PROXY").replace(&api, &url);
        self.set("GPUDEPLOY_RUNPOD_PROXY", proxy);
        line
    }
}
