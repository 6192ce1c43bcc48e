//! Finds and packs the program that is uploaded to the pod as its agent.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytes::Bytes;
use flate2::{Compress, Compression, FlushCompress, Status};

use crate::cuda::{Binary, Format, Version};
use crate::inspect;
use crate::util::home::write_private;
use crate::util::os::IS_LIKE_A_POD;
use crate::util::{Failure, Home, OrFail, Result, env_var, sha256_hex};

/// Every image has at least this glibc, so a build that needs no newer one is packed without libraries.
const OLDEST_GLIBC: Version = Version::new(2, 17);
/// The name of the Linux build, which on other systems is installed next to this program.
const LINUX_BUILD_NAME: &str = "gpudeploy-linux-x86_64";
/// What we link against, and the parts of glibc that NVIDIA's libraries and name lookups load, which must match it.
const LIBRARIES: [&str; 10] = [
    "ld-linux-x86-64.so.2",
    "libc.so.6",
    "libm.so.6",
    "libgcc_s.so.1",
    "libdl.so.2",
    "libpthread.so.0",
    "librt.so.1",
    "libresolv.so.2",
    "libnss_dns.so.2",
    "libnss_files.so.2",
];

/// A gzipped tar.
#[derive(Clone)]
pub struct Archive {
    pub data: Bytes,
    pub sha256: String,
}

/// The agent, ready to upload.
#[derive(Clone)]
pub struct Bundle {
    /// The file `gpudeploy`.
    pub program: Archive,
    /// The folder `lib/`, for an image whose own C library cannot start the program.
    pub libraries: Option<Archive>,
}

impl Archive {
    pub fn new(data: impl Into<Bytes>) -> Self {
        let data = data.into();
        Self { sha256: sha256_hex(&data), data }
    }

    /// The file `cache` holds a key and then the archive of the last files packed.
    fn of(files: &[(String, PathBuf)], cache: &Path) -> Result<Self> {
        let stamp =
            |path: &Path| path.metadata().ok().map(|file| (file.len(), file.modified().ok()));
        let stamps: Vec<_> = files.iter().map(|(_, path)| (path, stamp(path))).collect();
        let key = sha256_hex(format!("{stamps:?}"));
        if let Some(data) = std::fs::read(cache)
            .ok()
            .map(Bytes::from)
            .filter(|data| data.starts_with(key.as_bytes()))
        {
            return Ok(Self::new(data.slice(key.len()..)));
        }
        let data = pack(files)
            .or_fail("could not pack the agent", "check that gpudeploy's own file can be read")?;
        let _ = write_private(cache, &[key.as_bytes(), &data].concat());
        Ok(Self::new(data))
    }
}

impl Bundle {
    /// The small agent if it is there, and otherwise the whole client, which can do the same.
    pub fn prepare(home: &Home) -> Result<Self> {
        static PREPARED: OnceLock<Result<Bundle>> = OnceLock::new();
        let load = || match find_build()? {
            whole if let Some(small) = small_agent_beside(&whole) => {
                Self::load(small, "agent", home)
            }
            whole => Self::load(whole, "client", home),
        };
        PREPARED.get_or_init(load).clone()
    }

    pub fn of_whole_client(home: &Home) -> Result<Self> {
        Self::load(find_build()?, "client", home)
    }

    pub fn archives(&self) -> impl Iterator<Item = &Archive> {
        [&self.program].into_iter().chain(&self.libraries)
    }

    fn load(program: PathBuf, cache_name: &str, home: &Home) -> Result<Self> {
        let binary = inspect::file(&program)?;
        if (binary.format, binary.cpu.as_deref()) != (Format::ElfExecutable, Some("x86_64")) {
            return Err(Failure::input(
                format!(
                    "{} is not a Linux x86-64 program, so it cannot be the pod's agent",
                    program.display()
                ),
                "set GPUDEPLOY_AGENT to the Linux x86-64 build of gpudeploy",
            ));
        }
        let libraries = Some(libraries_for(&binary)).filter(|files| !files.is_empty());
        Ok(Self {
            program: Archive::of(&[("gpudeploy".into(), program)], &home.cache.join(cache_name))?,
            libraries: libraries
                .map(|files| Archive::of(&files, &home.cache.join("agent-libraries")))
                .transpose()?,
        })
    }
}

/// `cargo run` rebuilds only the client, so the agent beside it may be from older source.
fn small_agent_beside(whole: &Path) -> Option<PathBuf> {
    let name = whole.file_name()?.to_str().filter(|name| *name == LINUX_BUILD_NAME);
    let small =
        whole.with_file_name(name.map_or("gpudeploy-agent", |_| "gpudeploy-agent-linux-x86_64"));
    let is_same_build =
        |data: &[u8]| memchr::memmem::find(data, env!("GPUDEPLOY_BUILD").as_bytes()).is_some();
    let is_usable = env_var("GPUDEPLOY_AGENT").is_none()
        && inspect::map(&small).is_ok_and(|data| is_same_build(&data));
    is_usable.then_some(small)
}

fn find_build() -> Result<PathBuf> {
    if let Some(named) = std::env::var_os("GPUDEPLOY_AGENT").filter(|path| !path.is_empty()) {
        return Ok(named.into());
    }
    let own = std::env::current_exe()
        .or_fail("could not find this program's own file", "set GPUDEPLOY_AGENT to it")?;
    if cfg!(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")) {
        return Ok(own);
    }
    // An installer may have put only a link on the PATH.
    let beside = own.canonicalize().unwrap_or(own).with_file_name(LINUX_BUILD_NAME);
    let next = format!(
        "put the Linux x86-64 build, which every release archive and wheel has, at {}, or name it in GPUDEPLOY_AGENT",
        beside.display()
    );
    beside.exists().then_some(beside).ok_or_else(|| {
        Failure::input("there is no Linux build of gpudeploy to upload to the pod", next)
    })
}

/// This machine's loader and libraries, for a build that an older image could not start.
fn libraries_for(binary: &Binary) -> Vec<(String, PathBuf)> {
    if binary.glibc <= Some(OLDEST_GLIBC) || !IS_LIKE_A_POD {
        return Vec::new();
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut folders: Vec<&Path> =
        maps.lines().filter_map(|line| Path::new(&line[line.find('/')?..]).parent()).collect();
    folders.dedup();
    let find = |name: &str| {
        Some((
            format!("lib/{name}"),
            folders.iter().map(|folder| folder.join(name)).find(|path| path.exists())?,
        ))
    };
    LIBRARIES.into_iter().filter_map(find).collect()
}

fn pack(files: &[(String, PathBuf)]) -> io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, path) in files {
        // We write the header, since the file may have lost its mode in a zip, or never have had one.
        let file = File::open(path)?;
        let mut header = tar::Header::new_gnu();
        header.set_size(file.metadata()?.len());
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, name, file)?;
    }
    // In one call: the streaming encoder is generic, and so takes many seconds in a dev build.
    let archive = archive.into_inner()?;
    let mut packed = Vec::with_capacity(archive.len() + archive.len() / 8 + 1024);
    // A dev build is large, and changes often.
    let level = if cfg!(debug_assertions) { 2 } else { 9 };
    let status = Compress::new_gzip(Compression::new(level), 15).compress_vec(
        &archive,
        &mut packed,
        FlushCompress::Finish,
    )?;
    if status == Status::StreamEnd {
        Ok(packed)
    } else {
        Err(io::Error::other("it grew when it was compressed"))
    }
}
