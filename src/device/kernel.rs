//! The smoke kernels, and the same calculations on the CPU to check their results. Their source is in
//! `validations/smoke`.

use std::ffi::CStr;

use crate::cuda::Version;

/// The first GPUs with `mma.m16n8k8`.
pub const FIRST_WITH_TENSOR_KERNEL: Version = Version::new(7, 5);
/// The number of answers that `burn` compares with.
pub const ANSWERS: u64 = 1 << 16;
/// How often `multiply` adds up each product.
const CHAIN: i32 = 16;
const TENSOR_CASES: u64 = 16;
pub const TENSOR_TABLE_WORDS: u64 = TENSOR_CASES * 32 * 8;
/// The operations of one thread in one repeat of `multiply`. Its warp of 32 shares each product.
pub const TENSOR_OPERATIONS: f64 = (CHAIN * 2 * 16 * 8 * 8 / 32) as f64;

/// A PTX file. They are apart so that a driver or GPU that cannot load one still runs the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Module {
    Basic,
    Load,
    Tensor,
}

impl Module {
    pub fn ptx(self) -> &'static [u8] {
        match self {
            Self::Basic => include_bytes!("../../validations/smoke/kernel.ptx"),
            Self::Load => include_bytes!("../../validations/smoke/load.ptx"),
            Self::Tensor => include_bytes!("../../validations/smoke/tensor.ptx"),
        }
    }
}

/// A smoke kernel. Its source says what it does.
#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    Answer,
    Fill,
    Verify,
    Burn,
    Scan,
    Push,
    Multiply,
}

impl Kernel {
    /// Its module, and its name there.
    pub fn place(self) -> (Module, &'static CStr) {
        match self {
            Self::Answer => (Module::Basic, c"answer"),
            Self::Fill => (Module::Basic, c"fill"),
            Self::Verify => (Module::Basic, c"verify"),
            Self::Burn => (Module::Load, c"burn"),
            Self::Scan => (Module::Load, c"scan"),
            Self::Push => (Module::Load, c"push"),
            Self::Multiply => (Module::Tensor, c"multiply"),
        }
    }
}

/// What to write into memory: the bits in `keep` of a hash of each address, with those in `flip` inverted.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub seed: u32,
    pub keep: u32,
    pub flip: u32,
}

impl Pattern {
    pub fn hashed(seed: u32) -> Self {
        Self { seed, keep: !0, flip: 0 }
    }

    pub fn random() -> Self {
        Self::hashed(fastrand::u32(..))
    }

    /// The same word at every address.
    pub fn fixed(word: u32) -> Self {
        Self { seed: 0, keep: 0, flip: word }
    }

    pub fn complement(self) -> Self {
        Self { flip: !self.flip, ..self }
    }

    pub fn word(self, index: u64) -> u32 {
        (scramble((index as u32).wrapping_add(self.seed)) & self.keep) ^ self.flip
    }
}

/// The result of integer and floating-point arithmetic, which every GPU must match bit for bit.
pub fn answer(index: u64, seed: u32) -> u32 {
    let mut state = Pattern::hashed(seed).word(index);
    let mut sum = 0.0_f32;
    for round in 0..16 {
        state = scramble(state.wrapping_add(round));
        sum = sum.mul_add(0.75, (state >> 12) as f32);
    }
    state ^ sum.to_bits()
}

/// The table that `multiply` works through: eight words for each lane of each case.
///
/// Which lane holds which element is as in CUTLASS's `SM80_16x8_Row` and `SM80_8x8_Row`.
pub fn tensor_cases(seed: u32) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed.into());
    let mut row = |_| -> [i32; 8] { std::array::from_fn(|_| random.i32(-15..=15)) };
    let mut words = Vec::new();
    for _ in 0..TENSOR_CASES {
        let a: [_; 16] = std::array::from_fn(&mut row);
        let b_columns: [_; 8] = std::array::from_fn(&mut row);
        let sum = |row: usize, column: usize| {
            let product: i32 = a[row].iter().zip(b_columns[column]).map(|(x, y)| x * y).sum();
            ((CHAIN * product) as f32).to_bits()
        };
        for lane in 0..32 {
            let group = lane / 4;
            let at = lane % 4 * 2;
            let pair = |numbers: [i32; 8]| half(numbers[at]) | half(numbers[at + 1]) << 16;
            words.extend([pair(a[group]), pair(a[group + 8]), pair(b_columns[group]), 0]);
            words.extend(
                [group, group + 8].into_iter().flat_map(|row| [sum(row, at), sum(row, at + 1)]),
            );
        }
    }
    words
}

/// The float16 bits of a small whole number.
fn half(number: i32) -> u32 {
    if number == 0 {
        return 0;
    }
    let bits = (number as f32).to_bits();
    let sign = bits >> 16 & 0x8000;
    // The exponent's bias goes from 127 to 15, and the fraction from 23 bits to 10.
    sign | ((bits & 0x7fff_ffff) - (112 << 23)) >> 13
}

fn scramble(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

#[cfg(test)]
mod tests {
    #[test]
    fn small_numbers_have_their_ieee_half_bits() {
        assert_eq!([0, 1, -2, 3, 15].map(super::half), [0, 0x3c00, 0xc000, 0x4200, 0x4b80]);
    }
}
