//! Why something failed, and whose fault that was.

use serde::{Deserialize, Serialize};

use super::named::named_enum;

named_enum! {
    /// The reason for a failure, as scripts see it in `cause`. Released names never change.
    pub enum Cause {
        // The input, or this machine.
        BadInput = "bad-input",
        AmbiguousGpu = "ambiguous-gpu",
        UnknownGpu = "unknown-gpu",
        BadMetric = "bad-metric",
        BadRequirements = "bad-requirements",
        DamagedFile = "damaged-file",
        FileNotFound = "file-not-found",
        TooLarge = "too-large",
        MissingPackage = "missing-package",
        MissingTool = "missing-tool",
        NoContainerEngine = "no-container-engine",
        LedgerUnusable = "ledger-unusable",
        StoreUnusable = "store-unusable",
        UploadFailed = "upload-failed",
        EditedOnPod = "edited-on-pod",
        UploadsChanged = "uploads-changed",
        InputUnusable = "input-unusable",
        InputFailed = "input-failed",
        SweepRunning = "sweep-running",
        ProgramUnreadable = "program-unreadable",
        ImageUnusable = "image-unusable",
        ImagePullFailed = "image-pull-failed",
        RegistryUnreachable = "registry-unreachable",
        HubUnreachable = "hub-unreachable",

        // The program does not suit the GPU, its driver or the image.
        NotCuda = "not-cuda",
        NoGpuCode = "no-gpu-code",
        CannotTell = "cannot-tell",
        CpuOnlyBuild = "cpu-only-build",
        NoKernelImage = "no-kernel-image",
        GpuTooOld = "gpu-too-old",
        InvalidPtx = "invalid-ptx",
        PtxTargetMismatch = "ptx-target-mismatch",
        InvalidImage = "invalid-image",
        PtxTooNew = "ptx-too-new",
        JitUnavailable = "jit-unavailable",
        DriverTooOld = "driver-too-old",
        DriverTooNew = "driver-too-new",
        ForwardCompatUnsupported = "forward-compat-unsupported",
        CompatOlderThanDriver = "compat-older-than-driver",
        WrongCpuArchitecture = "wrong-cpu-architecture",
        MissingLibrary = "missing-library",
        LibraryTooOld = "library-too-old",
        GlibcTooOld = "glibc-too-old",
        FrameworkFailed = "framework-failed",

        // There is nothing to rent.
        OutOfStock = "out-of-stock",
        NotOffered = "not-offered",
        NotValidated = "not-validated",
        OverMaxPrice = "over-max-price",
        TooFewGpus = "too-few-gpus",
        TooLittleMemory = "too-little-memory",

        // The provider, or the account.
        NoKey = "no-key",
        BadKey = "bad-key",
        KeyNotAllowed = "key-not-allowed",
        NoFunds = "no-funds",
        NotFound = "not-found",
        RateLimited = "rate-limited",
        SearchQuotaSpent = "search-quota-spent",
        RequestRejected = "request-rejected",
        ProviderFailed = "provider-failed",
        CreateUnanswered = "create-unanswered",
        BlockedInQueue = "blocked-in-queue",
        ImageMissing = "image-missing",
        StopTimeFixed = "stop-time-fixed",
        PodNotConfirmedGone = "pod-not-confirmed-gone",

        // The host, or the agent on it.
        BootTimeout = "boot-timeout",
        Outbid = "outbid",
        HostLost = "host-lost",
        ContainerRestarted = "container-restarted",
        AgentFailed = "agent-failed",
        AgentRefused = "agent-refused",
        AgentUnreachable = "agent-unreachable",
        CheckCrashed = "check-crashed",
        KnownBadHost = "known-bad-host",
        NoGpuVisible = "no-gpu-visible",
        WrongGpu = "wrong-gpu",
        WrongGpuCount = "wrong-gpu-count",
        GpuInUse = "gpu-in-use",
        StubDriver = "stub-driver",
        DriverHung = "driver-hung",
        DriverLibraryMismatch = "driver-library-mismatch",
        HardwareFault = "hardware-fault",
        WrongAnswer = "wrong-answer",
        SlowMemory = "slow-memory",
        SlowGpu = "slow-gpu",
        SlowPcie = "slow-pcie",
        WeakHost = "weak-host",
        PeerCopyFailed = "peer-copy-failed",
        DiskFault = "disk-fault",
        DiskFull = "disk-full",

        // The job.
        InstallFailed = "install-failed",
        PythonUnavailable = "python-unavailable",
        SetupFailed = "setup-failed",
        UserError = "user-error",
        GpuOutOfMemory = "gpu-out-of-memory",
        HostOutOfMemory = "host-out-of-memory",
        CpuFallback = "cpu-fallback",
        NcclFailure = "nccl-failure",
        PackageMismatch = "package-mismatch",
        MissingCompiler = "missing-compiler",
        AccessDenied = "access-denied",
        DownloadFailed = "download-failed",
        CorruptFile = "corrupt-file",
        LossDiverged = "loss-diverged",
        OutputMissing = "output-missing",
        ServerFailed = "server-failed",

        // Results.
        OutputsNotSaved = "outputs-not-saved",
        NothingSaved = "nothing-saved",
        ResultsExpired = "results-expired",
        EndUnknown = "end-unknown",
        RestoreFailed = "restore-failed",

        // A cap, a scheduler, or the user.
        TimeLimit = "time-limit",
        Preempted = "preempted",
        MaxCost = "max-cost",
        MaxTime = "max-time",
        Idle = "idle",
        Interrupted = "interrupted",
        Declined = "declined",
        ClientDied = "client-died",
    }
}

impl Cause {
    /// Whether a log with this cause shows that the GPU, its driver or its libraries did not do the job's work.
    pub fn is_about_gpu(&self) -> bool {
        matches!(
            self,
            Self::NoKernelImage
                | Self::GpuTooOld
                | Self::InvalidPtx
                | Self::PtxTargetMismatch
                | Self::PtxTooNew
                | Self::DriverTooOld
                | Self::ForwardCompatUnsupported
                | Self::CompatOlderThanDriver
                | Self::DriverLibraryMismatch
                | Self::NoGpuVisible
                | Self::HardwareFault
                | Self::MissingLibrary
                | Self::CpuOnlyBuild
                | Self::CpuFallback
                | Self::GpuOutOfMemory
                | Self::NcclFailure
        )
    }
}

/// The party that is responsible for a failure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultOf {
    /// The user's program or settings.
    Job,
    /// The machine that the pod ran on.
    Host,
    /// The provider's API, or the network to it.
    Provider,
}

/// Lets tests compare a cause with the name that scripts see.
#[cfg(test)]
impl PartialEq<&str> for Cause {
    fn eq(&self, name: &&str) -> bool {
        self.as_str() == *name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_name_is_its_variant_and_any_other_is_kept() {
        for (json, cause) in
            [(r#""max-cost""#, Cause::MaxCost), (r#""new-one""#, Cause::Other("new-one".into()))]
        {
            assert_eq!(serde_json::from_str::<Cause>(json).unwrap(), cause);
            assert_eq!(serde_json::to_string(&cause).unwrap(), json);
        }
    }
}
