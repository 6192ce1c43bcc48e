//! The smoke kernels, and the same calculations on the CPU to check their results. The source is
//! `validations/smoke/kernel.cu`.

pub const PTX: &[u8] = include_bytes!("../../validations/smoke/kernel.ptx");

/// A smoke kernel that writes to a buffer.
#[derive(Clone, Copy, Debug)]
pub enum Kernel {
    /// Writes the results of integer and floating-point arithmetic.
    Answer,
    /// Writes a pattern, to test the memory.
    Fill,
}

impl Kernel {
    pub fn expected(self, index: u64, seed: u32) -> u32 {
        let mut state = scramble((index as u32).wrapping_add(seed));
        if let Self::Fill = self {
            return state;
        }
        let mut sum = 0.0_f32;
        for round in 0..16 {
            state = scramble(state.wrapping_add(round));
            sum = sum.mul_add(0.75, (state >> 12) as f32);
        }
        state ^ sum.to_bits()
    }
}

fn scramble(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}
