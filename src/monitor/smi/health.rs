//! The fields that tell the health of a GPU's memory: its errors, and what has been done about them.
//!
//! They are groups of the table in `fields`.

use super::field::{Field, OfGpu, field, unlisted};
use super::value::{count, enabled, yes};
use crate::monitor::nvml::field_id::*;
use crate::monitor::nvml::{Device, EccCounter, MemoryError, MemoryLocation, RetirementCause};

/// Two fields that are newer than the binding.
const INACTIVE_CORRECTED_ROWS: u32 = 301;
const INACTIVE_UNCORRECTED_ROWS: u32 = 302;

const ERRORS: &str = "A count of memory errors: volatile since the driver loaded, aggregate for all time.";

/// The counters of one kind of error over one span: one for each part of the memory, and their total.
macro_rules! ecc {
    ($name:literal, $kind:ident, $span:ident) => {
        ecc!($name, MemoryError::$kind, EccCounter::$span; device_memory Device, dram Device,
            register_file RegisterFile, l1_cache L1Cache, l2_cache L2Cache, texture_memory Texture, cbu Cbu, sram SRAM)
    };
    ($name:literal, $kind:expr, $span:expr; $($part:ident $place:ident),+) => {
        &[$(field(concat!("ecc.errors.", $name, ".", stringify!($part)), "", ERRORS,
                |gpu| count(gpu.device.memory_error_counter($kind, $span, MemoryLocation::$place)?)),)+
            field(concat!("ecc.errors.", $name, ".total"), "", ERRORS,
                |gpu| count(gpu.device.total_ecc_errors($kind, $span)?)),
            unlisted(concat!("ecc.errors.", $name, ".texture_shm"), "",
                |gpu| count(gpu.device.memory_error_counter($kind, $span, MemoryLocation::Shared)?))]
    };
}

#[rustfmt::skip]
pub const MODES: &[Field<OfGpu>] = &[
    field("dramEncryption.mode.current", "", "Whether the memory is encrypted now.",
        |gpu| enabled(gpu.once(Device::dram_encryption)?[0])),
    field("dramEncryption.mode.pending", "", "Whether it is after the next reboot.",
        |gpu| enabled(gpu.once(Device::dram_encryption)?[1])),
    field("ecc.mode.current", "", "Whether ECC is on now.",
        |gpu| enabled(gpu.once(Device::is_ecc_enabled)?.currently_enabled)),
    field("ecc.mode.pending", "", "Whether ECC is on after the next reboot.",
        |gpu| enabled(gpu.once(Device::is_ecc_enabled)?.pending_enabled)),
];

pub const ECC: [&[Field<OfGpu>]; 4] = [
    ecc!("corrected.volatile", Corrected, Volatile),
    ecc!("corrected.aggregate", Corrected, Aggregate),
    ecc!("uncorrected.volatile", Uncorrected, Volatile),
    ecc!("uncorrected.aggregate", Uncorrected, Aggregate),
];

#[rustfmt::skip]
pub const REPAIRS: &[Field<OfGpu>] = &[
    field("ecc.errors.uncorrected.volatile.sram.parity", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.volatileUncParity)),
    field("ecc.errors.uncorrected.volatile.sram.secded", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.volatileUncSecDed)),
    field("ecc.errors.uncorrected.aggregate.sram.parity", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.aggregateUncParity)),
    field("ecc.errors.uncorrected.aggregate.sram.secded", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.aggregateUncSecDed)),
    field("ecc.errors.uncorrected.aggregate.sram.thresholdExceeded", "", "Whether the SRAM has had too many errors.",
        |gpu| yes(gpu.once(Device::sram_errors)?.bThresholdExceeded != 0)),
    field("ecc.errors.uncorrected.aggregate.sram.l2", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.aggregateUncBucketL2)),
    field("ecc.errors.uncorrected.aggregate.sram.sm", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.aggregateUncBucketSm)),
    field("ecc.errors.uncorrected.aggregate.sram.mcu", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.aggregateUncBucketMcu)),
    field("ecc.errors.uncorrected.aggregate.sram.pcie", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.aggregateUncBucketPcie)),
    field("ecc.errors.uncorrected.aggregate.sram.other", "", ERRORS,
        |gpu| count(gpu.once(Device::sram_errors)?.aggregateUncBucketOther)),
    field("retired_pages.single_bit_ecc.count retired_pages.sbe", "", "Pages retired for repeated small errors.",
        |gpu| count(gpu.device.retired_pages(RetirementCause::MultipleSingleBitEccErrors)?.len() as u64)),
    field("retired_pages.double_bit.count retired_pages.dbe", "", "Pages retired for an uncorrected error.",
        |gpu| count(gpu.device.retired_pages(RetirementCause::DoubleBitEccError)?.len() as u64)),
    field("retired_pages.pending", "", "Whether a retirement awaits a reboot.",
        |gpu| yes(gpu.device.are_pages_pending_retired()?)),
    unlisted("repair.channel", "", |gpu| yes(gpu.once(Device::pending_repairs)?[0])),
    unlisted("repair.tpc", "", |gpu| yes(gpu.once(Device::pending_repairs)?[1])),
    unlisted("repair.impossible", "", |gpu| yes(gpu.device.has_unrepairable_memory()?)),
];

#[rustfmt::skip]
pub const REMAPPED: &[Field<OfGpu>] = &[
    field("remapped_rows.correctable remapped_rows.sbe", "", "Rows replaced for corrected errors.",
        |gpu| count(gpu.device.counter(NVML_FI_DEV_REMAPPED_COR, 0)?)),
    field("remapped_rows.correctable_inactive", "", "Such replacements that are not in force.",
        |gpu| count(gpu.device.counter(INACTIVE_CORRECTED_ROWS, 0)?)),
    field("remapped_rows.uncorrectable remapped_rows.dbe", "", "Rows replaced for uncorrected errors.",
        |gpu| count(gpu.device.counter(NVML_FI_DEV_REMAPPED_UNC, 0)?)),
    field("remapped_rows.uncorrectable_inactive", "", "Such replacements that are not in force.",
        |gpu| count(gpu.device.counter(INACTIVE_UNCORRECTED_ROWS, 0)?)),
    field("remapped_rows.pending", "", "Whether a replacement awaits a reset.",
        |gpu| yes(gpu.device.counter(NVML_FI_DEV_REMAPPED_PENDING, 0)? != 0)),
    field("remapped_rows.failure", "", "Whether a replacement has ever failed.",
        |gpu| yes(gpu.device.counter(NVML_FI_DEV_REMAPPED_FAILURE, 0)? != 0)),
    field("remapped_rows.histogram.max", "", "Banks with all of their spare rows left.",
        |gpu| count(gpu.once(Device::remap_histogram)?.max)),
    field("remapped_rows.histogram.high", "", "Banks with most of their spare rows left.",
        |gpu| count(gpu.once(Device::remap_histogram)?.high)),
    field("remapped_rows.histogram.partial", "", "Banks with some of their spare rows left.",
        |gpu| count(gpu.once(Device::remap_histogram)?.partial)),
    field("remapped_rows.histogram.low", "", "Banks with few of their spare rows left.",
        |gpu| count(gpu.once(Device::remap_histogram)?.low)),
    field("remapped_rows.histogram.none", "", "Banks with none of their spare rows left.",
        |gpu| count(gpu.once(Device::remap_histogram)?.none)),
];
