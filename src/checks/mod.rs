//! Judges what the stages observed on a pod. This module does no I/O.

pub mod gate;
mod history;
mod host;
mod measurements;
pub mod observed;
mod program;
pub mod setup;
mod smoke;
mod speed;
#[cfg(test)]
mod tests;

use crate::util::Cause;
use crate::util::named::named_enum;
use serde::{Deserialize, Serialize};

pub use history::History;
pub use host::{Order, judge_host};
pub use measurements::{GpuMeasurements, Measurements};
use observed::ProbeFailure;
pub use program::{device_of, judge_program};
pub use smoke::{LEAVE_GPU_OUT, Owner, is_too_slow, judge_smoke};

/// How a stage ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
    Simulated,
    /// The user stopped it.
    Stopped,
}

impl Status {
    pub fn word(self) -> &'static str {
        ["passed", "failed", "skipped", "simulated", "stopped"][self as usize]
    }
}

named_enum! {
    /// A step between renting a pod and terminating it. The steps are listed in their order.
    pub enum StageName {
        Prepare = "prepare",
        Rent = "rent",
        Boot = "boot",
        Host = "host",
        Smoke = "smoke",
        Store = "store",
        Upload = "upload",
        Apt = "apt",
        Install = "install",
        Inputs = "inputs",
        Setup = "setup",
        Program = "program",
        Nodes = "nodes",
        Trial = "trial",
        Resume = "resume",
        Job = "job",
        Outputs = "outputs",
        End = "end",
    }
}

/// The result of one stage, shown as one line of a run's report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub name: StageName,
    pub status: Status,
    pub seconds: f64,
    pub detail: String,
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Only the `smoke` stage has these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measurements: Option<Measurements>,
}

/// Why a check failed, and how to fix it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub cause: Cause,
    pub message: String,
    pub fix: String,
}

impl Fault {
    pub fn of_host(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), fix: "use another host".into() }
    }
}

/// The result of a check. It passed if there is no fault.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Judgement {
    pub fault: Option<Fault>,
    pub summary: String,
    pub warnings: Vec<String>,
    pub measurements: Option<Measurements>,
}

impl Judgement {
    fn failed(fault: Fault) -> Self {
        Self { fault: Some(fault), ..Self::default() }
    }

    pub fn stage(&self, name: StageName, seconds: f64, simulated: bool) -> Stage {
        let (status, detail) = match &self.fault {
            Some(fault) => (Status::Failed, &fault.message),
            None => (if simulated { Status::Simulated } else { Status::Passed }, &self.summary),
        };
        Stage {
            name,
            status,
            seconds,
            detail: detail.clone(),
            warnings: self.warnings.clone(),
            measurements: self.measurements.clone(),
        }
    }
}

impl Stage {
    pub fn skipped(name: StageName, why: &str) -> Self {
        Self {
            name,
            status: Status::Skipped,
            seconds: 0.0,
            detail: why.into(),
            warnings: Vec::new(),
            measurements: None,
        }
    }
}

/// A check that could not run is never a pass.
impl From<&ProbeFailure> for Fault {
    fn from(failure: &ProbeFailure) -> Self {
        let (cause, fix) = match failure {
            ProbeFailure::Hung { .. } => {
                (Cause::DriverHung, "reset the GPU or restart the machine")
            }
            ProbeFailure::Crashed { .. } => {
                (Cause::CheckCrashed, "check the driver's installation")
            }
            ProbeFailure::NoDriver { .. } => {
                (Cause::NoGpuVisible, "install NVIDIA's driver, or give the container the GPU")
            }
            ProbeFailure::Cuda { code, .. } => cuda_cause(*code),
        };
        Self { cause, message: failure.to_string(), fix: fix.into() }
    }
}

fn cuda_cause(code: i32) -> (Cause, &'static str) {
    match code {
        2 | 46 => (Cause::GpuInUse, "stop the other process that is using the GPU"),
        3 => {
            (Cause::NoGpuVisible, "check that `nvidia-smi` works, and that /dev/nvidia-uvm exists")
        }
        304 => (Cause::NoGpuVisible, "let the container or sandbox open the /dev/nvidia* devices"),
        805..=811 => {
            (Cause::NoGpuVisible, "start the MPS daemon, or unset CUDA_MPS_PIPE_DIRECTORY")
        }
        500 => (
            Cause::DriverLibraryMismatch,
            "update the driver and the container runtime, which disagree",
        ),
        34 => (Cause::StubDriver, "remove lib/stubs from the library path"),
        35 | 36 => (Cause::DriverTooOld, "use a newer driver"),
        100 | 101 => (
            Cause::NoGpuVisible,
            "check that CUDA_VISIBLE_DEVICES is unset or names a GPU that is there, and that the container has the GPU",
        ),
        98 | 209 => (Cause::NoKernelImage, "add a -gencode for this GPU, or choose another"),
        200 => (Cause::InvalidImage, "use a newer driver, or rebuild with `--compress-mode=speed`"),
        218 => (Cause::InvalidPtx, "run ptxas on the PTX for this GPU to see why"),
        221 | 223 => (
            Cause::JitUnavailable,
            "build with SASS, or repair the driver's files and CUDA_DISABLE_PTX_JIT",
        ),
        222 => (Cause::PtxTooNew, "build with SASS for this GPU, or use a newer driver"),
        802 => (Cause::NoGpuVisible, "start the host's Fabric Manager"),
        803 => (
            Cause::DriverLibraryMismatch,
            "remove any compat folder from the library path, or restart after a driver update",
        ),
        804 => (Cause::ForwardCompatUnsupported, "remove the compat folder from the library path"),
        // Errors of ECC and NVLink, a kernel that faulted, and the unknown error of a GPU that has fallen off the bus.
        214 | 220 | 226 | 700 | 702 | 714..=719 | 999 => {
            (Cause::HardwareFault, "reset the GPU or restart the machine")
        }
        _ => (Cause::CheckCrashed, "check the driver's installation with `nvidia-smi`"),
    }
}
