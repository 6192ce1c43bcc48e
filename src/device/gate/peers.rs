//! Tests the copies between GPUs.

use super::{Subject, speed};
use crate::checks::gate::{Level, PeerCopy, PeerPath};
use crate::checks::observed::Probed;
use crate::device::Gpus;
use crate::device::cuda::BLOCKS;
use crate::device::kernel::{Kernel, Pattern};

const WORDS: u64 = (128 << 20) / 4;

/// The quick level goes around a ring, so that every GPU sends and receives. The deep level tries every pair.
pub(super) fn test(subjects: &[Subject], wanted: PeerPath) -> Vec<PeerCopy> {
    let count = subjects.len();
    let farthest = if subjects[0].level == Level::Deep { count - 1 } else { 1 };
    let mut copies = Vec::new();
    for (from, distance) in (0..count).flat_map(|from| (1..=farthest).map(move |by| (from, by))) {
        let to = (from + distance) % count;
        let mut copy = PeerCopy { from, to, ..PeerCopy::default() };
        if let Err(failure) = test_pair(&subjects[from], &subjects[to], wanted, &mut copy) {
            copy.intact = false;
            copy.error = Some(failure.to_string());
        }
        let has_failed = !copy.intact;
        copies.push(copy);
        if has_failed {
            break;
        }
    }
    copies
}

fn test_pair(from: &Subject, to: &Subject, wanted: PeerPath, copy: &mut PeerCopy) -> Probed<()> {
    let gpus = from.gpus;
    let source = from.pair[0].first(WORDS).first(to.pair[1].words);
    let target = to.pair[1].first(source.words);
    let connected = match gpus.real().filter(|_| wanted == PeerPath::Direct) {
        Some(cuda) => cuda.connect(from.index, to.index).map(|is_direct| is_direct.then_some(cuda)),
        None => Ok(None),
    };
    // Programs then copy through the host too.
    let direct = connected.unwrap_or_else(|failure| {
        copy.error = Some(failure.to_string());
        None
    });
    copy.path = Some(if direct.is_some() { PeerPath::Direct } else { PeerPath::ThroughHost });

    let pattern = Pattern::random();
    gpus.fill(source, pattern)?;
    // The first copy wakes the link.
    gpus.copy(source, target, 1)?;
    let mut seconds = gpus.copy(source, target, 1)?;
    copy.intact = gpus.count_wrong(target, pattern)? == 0;
    if let Some(cuda) = direct.filter(|cuda| cuda.function(from.index, Kernel::Push).is_ok()) {
        cuda.fill(source, pattern.complement())?;
        let arguments = [source.address, source.words / 4, target.address];
        let push = || cuda.start(from.index, Kernel::Push, BLOCKS, &arguments);
        let pushed = cuda.time(from.index, push, || ())?;
        seconds = seconds.map(|copied| copied.min(pushed));
        copy.intact &= cuda.count_wrong(target, pattern.complement())? == 0;
    }
    let timed = seconds.filter(|_| from.is_timed && to.is_timed);
    copy.bandwidth = timed.map(|seconds| speed(source.bytes(), seconds));
    Ok(())
}
