//! Gathers series into families, for the Prometheus library to encode.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::monitor::units::Bytes;

/// A job chooses some of its own labels, and must not be able to swell the page with them.
const LONGEST_LABEL: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Labels(Vec<(&'static str, String)>);

impl Labels {
    pub fn with(&self, name: &'static str, value: impl ToString) -> Self {
        let value: String = value.to_string().chars().take(LONGEST_LABEL).collect();
        // To Prometheus an empty label is an absent one, so it must not tell two series apart here.
        let label = (!value.is_empty()).then_some((name, value));
        Self(self.0.iter().cloned().chain(label).collect())
    }

    pub fn maybe(&self, name: &'static str, value: Option<impl ToString>) -> Self {
        value.map_or_else(|| self.clone(), |value| self.with(name, value))
    }
}

/// What a series can hold. `None` is unknown.
pub trait Value {
    fn known(self) -> Option<f64>;
}

impl Value for f64 {
    fn known(self) -> Option<f64> {
        Some(self)
    }
}

impl Value for u64 {
    fn known(self) -> Option<f64> {
        Some(self as f64)
    }
}

impl Value for bool {
    fn known(self) -> Option<f64> {
        Some(self.into())
    }
}

impl Value for Bytes {
    fn known(self) -> Option<f64> {
        self.0.known()
    }
}

impl<T: Value> Value for Option<T> {
    fn known(self) -> Option<f64> {
        self?.known()
    }
}

/// Prometheus has shares run from 0 to 1.
pub fn ratio(percent: Option<u32>) -> Option<f64> {
    percent.map(|percent| f64::from(percent) / 100.0)
}

#[derive(Default)]
pub struct Page(BTreeMap<&'static str, SeriesSet>);

#[derive(Default)]
struct SeriesSet {
    help: &'static str,
    series: BTreeMap<Labels, f64>,
}

impl Page {
    /// Adds to a series, if the value is known. A name that ends in `_total` is a counter's.
    pub fn add(&mut self, name: &'static str, help: &'static str, labels: &Labels, value: impl Value) {
        if let Some(value) = value.known() {
            let family = self.0.entry(name).or_insert(SeriesSet { help, ..SeriesSet::default() });
            *family.series.entry(labels.clone()).or_default() += value;
        }
    }

    pub fn text(self) -> String {
        let families: Vec<_> = self.0.into_iter().map(|(name, family)| family.named(name)).collect();
        TextEncoder::new().encode_to_string(&families).expect("every family has a name and a series")
    }
}

impl SeriesSet {
    fn named(self, name: &str) -> MetricFamily {
        let mut family = MetricFamily::default();
        family.set_name(format!("vramscope_{name}"));
        family.set_help(self.help.into());
        family.set_field_type(if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE });
        family.set_metric(self.series.into_iter().map(metric).collect());
        family
    }
}

fn metric((labels, value): (Labels, f64)) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    let mut metric = Metric::from_label(labels.0.into_iter().map(pair).collect());
    // The family's type decides which of the two is written.
    let (mut gauge, mut counter) = (Gauge::default(), Counter::default());
    gauge.set_value(value);
    counter.set_value(value);
    metric.set_gauge(gauge);
    metric.set_counter(counter);
    metric
}
