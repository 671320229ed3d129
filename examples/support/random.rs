//! Repeatable random sizes.

pub struct Random(pub u64);

impl Random {
    /// From 0 up to, and not including, `bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    pub fn log_uniform(&mut self, least: usize, most: usize) -> usize {
        let fraction = self.below(1 << 30) as f64 / f64::from(1 << 30);
        (least as f64 * (most as f64 / least as f64).powf(fraction)) as usize
    }
}
