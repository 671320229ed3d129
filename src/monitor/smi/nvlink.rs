//! `nvlink -s` and `nvlink -e`: the speed or the error counters of each link. A GPU with no links is left out.

use super::exit::Exit;
use super::gpu::Gpu;
use super::table;
use super::value::shown;
use crate::monitor::nvml::field_id::*;
use crate::monitor::nvml::{Device, LinkState};

const COUNTERS: [(&str, u32); 3] = [
    ("Replay Errors", NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY),
    ("Recovery Errors", NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY),
    ("CRC Errors", NVML_FI_DEV_NVLINK_ERROR_DL_CRC),
];
/// What the fifth generation of NVLink counts in their place.
const PACKET_COUNTERS: [(&str, u32); 18] = [
    ("Tx packets", NVML_FI_DEV_NVLINK_COUNT_XMIT_PACKETS),
    ("Tx bytes", NVML_FI_DEV_NVLINK_COUNT_XMIT_BYTES),
    ("Rx packets", NVML_FI_DEV_NVLINK_COUNT_RCV_PACKETS),
    ("Rx bytes", NVML_FI_DEV_NVLINK_COUNT_RCV_BYTES),
    ("Malformed packet Errors", NVML_FI_DEV_NVLINK_COUNT_MALFORMED_PACKET_ERRORS),
    ("Buffer overrun Errors", NVML_FI_DEV_NVLINK_COUNT_BUFFER_OVERRUN_ERRORS),
    ("Rx Errors", NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS),
    ("Rx remote Errors", NVML_FI_DEV_NVLINK_COUNT_RCV_REMOTE_ERRORS),
    ("Rx General Errors", NVML_FI_DEV_NVLINK_COUNT_RCV_GENERAL_ERRORS),
    ("Local link integrity Errors", NVML_FI_DEV_NVLINK_COUNT_LOCAL_LINK_INTEGRITY_ERRORS),
    ("Tx discards", NVML_FI_DEV_NVLINK_COUNT_XMIT_DISCARDS),
    ("Link recovery successful events", NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_SUCCESSFUL_EVENTS),
    ("Link recovery failed events", NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_FAILED_EVENTS),
    ("Total link recovery events", NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS),
    ("Effective Errors", NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_ERRORS),
    ("Effective BER", NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_BER),
    ("Symbol Errors", NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS),
    ("Symbol BER", NVML_FI_DEV_NVLINK_COUNT_SYMBOL_BER),
];

#[derive(Clone, Copy)]
pub enum Question {
    Status,
    Errors,
}

pub fn report(question: Question, gpus: &[Gpu]) -> String {
    let mut text = String::new();
    for gpu in gpus {
        let links = gpu.device.links().unwrap_or_else(|error| {
            gpu.session.trouble.borrow_mut().get_or_insert(Exit::unreachable(gpu.device.index, &error));
            Vec::new()
        });
        if links.is_empty() {
            continue;
        }
        text += &table::heading(gpu);
        if links.iter().all(|&(_, state)| state == LinkState::Inactive) {
            let what = if let Question::Status = question { "information" } else { "errors" };
            text += &format!("NVML: Unable to retrieve NVLink {what} as all links are inActive\n");
            continue;
        }
        text.extend(links.into_iter().map(|(link, state)| match (question, state) {
            (Question::Status, LinkState::Active) => {
                let speed = gpu.device.link_speed(link).map(|megabytes| megabytes as f64 / 1_000.0);
                format!("\t Link {link}: {}\n", shown(speed, " GB/s"))
            }
            (Question::Status, LinkState::Asleep) => format!("\t Link {link} in Sleep state\n"),
            (Question::Status, LinkState::Inactive) => format!("\t Link {link}: <inactive>\n"),
            (Question::Errors, LinkState::Inactive) => String::new(),
            (Question::Errors, _) => errors(gpu.device, link),
        }));
    }
    text
}

fn errors(device: &Device, link: u32) -> String {
    let line = |label: &str, id| {
        // An error rate has its mantissa in the second byte, and its negative exponent in the first.
        let is_rate =
            matches!(id, NVML_FI_DEV_NVLINK_COUNT_EFFECTIVE_BER | NVML_FI_DEV_NVLINK_COUNT_SYMBOL_BER);
        let figure = device.counter(id, link).map(|bits| match is_rate {
            true => format!("{}e-{}", bits >> 8 & 0xF, bits & 0xFF),
            false => bits.to_string(),
        });
        format!("\t Link {link}: {label}: {}\n", shown(figure, ""))
    };
    let counts_packets = device.counter(NVML_FI_DEV_NVLINK_COUNT_XMIT_PACKETS, link).is_ok();
    let counters = if counts_packets { &PACKET_COUNTERS[..] } else { &COUNTERS };
    let mut text: String = counters.iter().map(|&(label, id)| line(label, id)).collect();
    if counts_packets {
        let bin = |bin| line(&format!("FEC Errors - {bin}"), NVML_FI_DEV_NVLINK_COUNT_FEC_HISTORY_0 + bin);
        text.extend((0..16).map(bin));
    }
    text + "\n"
}
