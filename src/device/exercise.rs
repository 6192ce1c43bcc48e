//! The smoke stage: tests the arithmetic, the memory and the copies of each GPU.

use super::{Buffer, Gpus, Kernel};
use crate::checks::observed::{Exercise, PeerCopy, ProbeFailure, Probed, Smoke};

const ANSWERS: u64 = 1 << 16;
/// 1 GiB, which is several times any L2 cache.
const BLOCK_WORDS: u64 = 1 << 28;
const TESTED_PCT: u64 = 85;
const TIMED_COPIES: u32 = 8;
const OUT_OF_MEMORY: i32 = 2;

pub fn smoke(gpus: &mut dyn Gpus) -> Probed<Smoke> {
    let seed = fastrand::u32(..);
    let mut smoke = Smoke::default();
    let mut pairs = Vec::new();
    for gpu in 0..gpus.count() {
        let (exercise, pair) = exercise(gpus, gpu, seed)?;
        smoke.gpus.push(exercise);
        pairs.push(pair);
    }
    // Around a ring, so that every GPU both sends and receives.
    for from in (0..pairs.len()).filter(|_| pairs.len() > 1) {
        let to = (from + 1) % pairs.len();
        let words = pairs[from].0.words.min(pairs[to].1.words).min(BLOCK_WORDS / 8);
        let source = Buffer { words, ..pairs[from].0 };
        let target = Buffer { words, ..pairs[to].1 };
        let seed = seed.wrapping_sub(1 + from as u32);
        gpus.run(Kernel::Fill, source, seed)?;
        let bandwidth = gpus.copy(source, target, 1)?.map(|seconds| gigabytes(words) / seconds);
        smoke.peers.push(PeerCopy {
            from,
            to,
            intact: gpus.verify(target, seed)? == words,
            bandwidth,
        });
    }
    Ok(smoke)
}

fn exercise(gpus: &mut dyn Gpus, gpu: usize, seed: u32) -> Probed<(Exercise, (Buffer, Buffer))> {
    let answers = gpus.allocate(gpu, ANSWERS)?;
    gpus.run(Kernel::Answer, answers, seed)?;
    let got = gpus.read(answers)?;
    let wrong_answers = (0..)
        .zip(got)
        .filter(|&(index, word)| word != Kernel::Answer.expected(index, seed))
        .count() as u64;

    let budget = gpus.free_words(gpu)? * TESTED_PCT / 100;
    let words = (budget / 2).clamp(1, BLOCK_WORDS);
    let mut blocks = vec![gpus.allocate(gpu, words)?, gpus.allocate(gpu, words)?];
    for _ in 2..budget / words {
        match gpus.allocate(gpu, words) {
            Ok(block) => blocks.push(block),
            Err(ProbeFailure::Cuda { code: OUT_OF_MEMORY, .. }) => break,
            Err(failure) => return Err(failure),
        }
    }
    // All blocks are written before any is read, each with its own pattern.
    let seeded = || {
        blocks
            .iter()
            .zip(0_u32..)
            .map(|(block, index)| (*block, seed.wrapping_add(index.wrapping_mul(0x9E37_79B9))))
    };
    seeded().try_for_each(|(block, seed)| gpus.run(Kernel::Fill, block, seed))?;
    let mut wrong_words = 0;
    for (block, seed) in seeded() {
        wrong_words += words.abs_diff(gpus.verify(block, seed)?);
    }

    // The first copy is not timed: it only raises the GPU's clock speed.
    gpus.copy(blocks[0], blocks[1], TIMED_COPIES)?;
    let bandwidth = gpus
        .copy(blocks[0], blocks[1], TIMED_COPIES)?
        .map(|seconds| 2.0 * gigabytes(words) / seconds);
    let tested_mib = (blocks.len() as u64 * words * 4) >> 20;
    Ok((Exercise { wrong_answers, tested_mib, wrong_words, bandwidth }, (blocks[0], blocks[1])))
}

fn gigabytes(words: u64) -> f64 {
    words as f64 * 4.0 / 1e9
}
