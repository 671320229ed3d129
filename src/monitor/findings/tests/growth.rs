//! Seeded simulations of healthy and leaking jobs, sampled as a job samples itself.

use std::ops::Range;

use crate::channel::floors::Floors as Rings;
use crate::monitor::findings::diagnose;
use crate::monitor::findings::rise;
use crate::monitor::model::{GrowingPart, Severity, Watch};
use crate::monitor::sample::Floors;
use crate::monitor::scene::{Scene, uuid};
use crate::monitor::units::Bytes;

struct Dice(u64);

impl Dice {
    /// SplitMix64.
    fn roll(&mut self, range: Range<f64>) -> f64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        range.start + (range.end - range.start) * (mixed ^ (mixed >> 31)) as f64 / u64::MAX as f64
    }

    /// Activations at a random moment of a step, a quarter of which is spent at the floor.
    fn sawtooth(&mut self) -> f64 {
        self.roll(-2_000.0..6_000.0).max(0.0)
    }
}

fn history(rings: &Rings) -> Vec<Floors> {
    rings.scales().map(|(period_ms, mib)| Floors { device: uuid(0).into(), period_ms, mib }).collect()
}

/// Each second at which a job whose MiB are `shape` of time is called growing, and its MiB a second.
fn alarms(seconds: u64, mut shape: impl FnMut(f64) -> f64) -> Vec<(u64, f64)> {
    let (mut rings, mut alarms) = (Rings::default(), Vec::new());
    for ms in (0..=seconds * 1_000).step_by(250) {
        let mib = shape(ms as f64 / 1_000.0);
        rings.note(ms, (mib as u64) << 20);
        if ms % if ms < 300_000 { 1_000 } else { 15_000 } == 0 {
            alarms.extend(
                rise::find(&history(&rings), mib).map(|rise| (ms / 1_000, rise.mib_per_minute / 60.0)),
            );
        }
    }
    alarms
}

#[track_caller]
fn assert_silent<F: FnMut(f64) -> f64>(seconds: u64, shape: impl Fn(Dice) -> F) {
    let first = |seed| Some((seed, *alarms(seconds, shape(Dice(seed))).first()?));
    assert_eq!((0..200).filter_map(first).collect::<Vec<_>>(), []);
}

#[test]
fn a_sawtooth_is_silent_even_when_its_floor_is_seldom_seen() {
    assert_silent(200, |mut dice| move |_| 2_000.0 + dice.sawtooth());
    assert_silent(600, |mut dice| move |_| 2_000.0 + dice.roll(0.0..8_000.0));
}

#[test]
fn batches_of_random_length_are_silent() {
    assert_silent(600, |mut dice| {
        let (pace, mut until, mut batch) = (dice.roll(0.2..8.0), 0.0, 0.0);
        move |t| {
            if t >= until {
                (until, batch) = (t + pace, dice.roll(0.0..3_000.0));
            }
            2_000.0 + batch + dice.sawtooth()
        }
    });
}

#[test]
fn warm_up_and_one_step_are_silent() {
    for noise in [0.0, 1.0] {
        assert_silent(90, |mut dice| {
            let (end, size) = (dice.roll(10.0..30.0), dice.roll(500.0..30_000.0));
            move |t| if t < end { size * t / end } else { size + noise * dice.sawtooth() }
        });
        assert_silent(150, |mut dice| {
            let when = dice.roll(5.0..100.0);
            move |t| if t < when { 2_000.0 } else { 9_000.0 } + noise * dice.sawtooth()
        });
    }
    assert_silent(150, |mut dice| {
        let pace = dice.roll(1.0..30.0);
        move |t| [518.0, 610.0, 676.0, 762.0, 1_324.0][((t / pace) as usize).min(4)]
    });
}

#[test]
fn a_generation_loop_is_silent() {
    assert_silent(900, |mut dice| {
        // A first climb that outlasts the shortest window cannot be told from a leak.
        let (rate, mut start, mut length) = (dice.roll(5.0..200.0), 0.0, dice.roll(20.0..38.0));
        move |t| {
            if t >= start + length {
                (start, length) = (t, dice.roll(3.0..70.0));
            }
            14_000.0 + rate * (t - start)
        }
    });
}

#[test]
fn a_steady_leak_is_found_in_40_s_and_dropped_once_it_stops() {
    let found = alarms(900, |t| 2_000.0 + 30.0 * t.min(400.0));
    assert_eq!(found[0], (40, 30.0));
    assert!(found.last().unwrap().0 <= 465, "{found:?}");
    let freed = alarms(900, |t| 2_000.0 + if t < 400.0 { 30.0 * t } else { 0.0 });
    assert!(freed.last().unwrap().0 < 400);
}

#[test]
fn leaks_of_every_pace_are_found_under_a_sawtooth() {
    // MiB a step, seconds a step, and the second by which every seed must have found it.
    let leaks =
        [(7.5, 0.25, 75), (200.0, 4.0, 90), (500.0, 25.0, 300), (500.0, 180.0, 1_800), (1.0, 30.0, 3_000)];
    for (size, pace, limit) in leaks {
        for seed in 0..30 {
            let mut dice = Dice(seed);
            let found = alarms(limit, |t| 2_000.0 + size * (t / pace).floor() + dice.sawtooth());
            let is_right = found.last().is_some_and(|(_, rate)| (0.7..1.3).contains(&(rate * pace / size)));
            assert!(is_right, "{size} MiB every {pace} s, seed {seed}: {found:?}");
        }
    }
}

#[test]
fn one_look_at_a_jobs_history_gives_the_rate_and_the_time_left() {
    for (pace_s, severity) in [(1, Severity::Problem), (3_000, Severity::Note)] {
        let mut rings = Rings::default();
        (0..=36_000).for_each(|second| rings.note(second * 1_000, (second << 20) / pace_s * 10));
        let (mut scene, live) = (Scene::new(1), 360_000 / pace_s);
        scene.process(100, 50, "python train.py").pool(0, [live, 6_000, 6_000]).with(|job| {
            job.channels[0].history = history(&rings);
        });
        scene.0.gpus[0].memory.as_mut().unwrap().free = Bytes::mib(30_000);
        let finding = &diagnose(Watch::default().observe(scene.0)).findings[0];
        assert_eq!(finding.severity, severity);
        if pace_s == 1 {
            let json = serde_json::to_value(finding).unwrap();
            assert_eq!([&json["bytes_per_minute"], &json["seconds_until_full"]], [600 << 20, 3_600]);
        }
    }
}

#[test]
fn the_time_left_ends_at_a_jobs_own_limit_and_its_cache_is_no_room_for_other() {
    // 20 MiB a second, to 1,400 MiB. The cache is 6,000 MiB, and 30,000 MiB are free.
    for (grows_live, limits, seconds, words) in [
        (true, &[None][..], 1_800, "the GPU is full"),
        (true, &[Some(8_192)], 339, "it reaches its own limit of 8.0 GiB"),
        (true, &[Some(2_048)], 300, "it reaches its own limit of 2.0 GiB"),
        (true, &[Some(60_000)], 1_800, "the GPU is full"),
        (true, &[Some(8_192), None], 1_805, "the GPU is full"),
        (false, &[Some(8_192)], 1_500, "the GPU is full"),
    ] {
        let mut watch = Watch::default();
        let looks = (0..=45).map(|second| {
            let [live, other] = if grows_live { [500 + 20 * second, 500] } else { [500, 500 + 20 * second] };
            let mut scene = Scene::new(1);
            let mut job = scene.process(100, 50, "python train.py").pool(0, [live, 6_000, 0]).uses(0, other);
            if limits.len() > 1 {
                job = job.pool(0, [0, 100, 0]);
            }
            job.with(|job| {
                let pools = job.channels[0].pools.iter_mut();
                pools.zip(limits).for_each(|(pool, limit)| pool.limit = limit.map(Bytes::mib));
            });
            scene.0.gpus[0].memory.as_mut().unwrap().free = Bytes::mib(30_000);
            scene.0.uptime_ms = second * 1_000;
            diagnose(watch.observe(scene.0))
        });
        let findings = looks.last().unwrap().findings;
        let finding = findings.iter().find(|finding| finding.growth.is_some()).unwrap();
        assert_eq!(finding.growth.unwrap().seconds_until_full, Some(seconds), "{limits:?}");
        assert!(finding.evidence.contains(words), "{}", finding.evidence);
    }
}

#[test]
fn a_watching_monitor_sees_live_and_other_grow_and_ignores_cache() {
    for (rates, expected) in
        [([20, 0, 0], Some(GrowingPart::Live)), ([0, 20, 0], None), ([0, 0, 20], Some(GrowingPart::Other))]
    {
        let mut watch = Watch::default();
        let looks = (0..=45).map(|second| {
            let [live, cached, other] = rates.map(|rate| 500 + rate * second);
            let mut scene = Scene::new(1);
            scene.process(100, 50, "python train.py").pool(0, [live, cached, cached]).uses(0, other);
            scene.0.uptime_ms = second * 1_000;
            diagnose(watch.observe(scene.0))
        });
        let findings = looks.collect::<Vec<_>>().pop().unwrap().findings;
        let parts: Vec<GrowingPart> = findings.iter().map(|finding| finding.growth.unwrap().part).collect();
        assert_eq!(parts, Vec::from_iter(expected));
    }
}

/// The severity of `growing` after this long, for a job whose floor is `shape` and whose peak is `above` it.
fn severity_after(seconds: u64, above: u64, shape: impl Fn(u64) -> u64) -> Severity {
    let mut rings = Rings::default();
    (0..=seconds).for_each(|second| rings.note(second * 1_000, shape(second) << 20));
    let mut scene = Scene::new(1);
    (scene.process(100, 50, "python serve.py").pool(0, [shape(seconds), 0, 0]))
        .with(|job| job.channels[0].history = history(&rings))
        .with_pool(|pool| pool.peak_live = Bytes::mib(shape(seconds) + above));
    diagnose(Watch::default().observe(scene.0)).findings[0].severity
}

#[test]
fn a_model_that_loads_steadily_is_a_note_and_a_leak_as_fast_is_a_problem() {
    for (seconds, pace) in [(45, 1_000), (60, 480), (300, 150)] {
        for temporaries in [0, 1_000] {
            for imports in [0, 20] {
                let loading = |second: u64| pace * second.saturating_sub(imports);
                assert_eq!(severity_after(imports + seconds, temporaries, loading), Severity::Note, "{pace}");
            }
        }
    }
    let after_a_model = |second: u64| 14_000 * second.min(5) / 5 + 200 * second.saturating_sub(100);
    assert_eq!(severity_after(160, 0, after_a_model), Severity::Note);
    assert_eq!(severity_after(160, 6_000, after_a_model), Severity::Problem);
    assert_eq!(
        severity_after(60, 6_000, |second| 14_000 * second.min(2) / 2 + 200 * second),
        Severity::Problem
    );
    assert_eq!(severity_after(60, 0, |second| 40 * second), Severity::Note);
    assert_eq!(severity_after(700, 0, |second| 40 * second), Severity::Problem);
    assert_eq!(severity_after(60, 2, |second| 80 * second), Severity::Problem);
}
