//! The files of `assets/fleet`, against a real Prometheus that scrapes three exporters.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::exporter::{Exporter, SERVE};
use crate::job::{Job, dead_family};
use crate::world::*;

struct Prometheus(String);

impl Prometheus {
    fn scraping(world: &World, exporters: &[Exporter]) -> Self {
        let targets: Vec<_> = exporters.iter().map(|exporter| &exporter.address).collect();
        let settings = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [format!("{ROOT}/assets/fleet/alerts.yml")],
            "scrape_configs": [{"job_name": "vramscope", "static_configs": [{"targets": targets}]}],
        });
        world.write("prometheus.yml", &settings.to_string());
        let mut command = Command::new("prometheus");
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:0",
        ]);
        let log = command.stderr(Stdio::piped()).spawn().expect("this test needs prometheus").stderr.unwrap();
        let mut lines = BufReader::new(log).lines().map_while(Result::ok);
        let line = lines.find(|line| line.contains("Listening on")).expect("prometheus ended");
        std::thread::spawn(move || lines.count());
        Self(format!("http://{}", line.split_once("address=").unwrap().1.split(' ').next().unwrap()))
    }

    /// Waits until the query has a result.
    fn query(&self, query: &str) -> Vec<Value> {
        eprintln!("asking for {query}");
        wait_for(|| {
            let ran = Ran::of(promtool("query --format=json instant").args([&self.0, query]));
            serde_json::from_str::<Vec<Value>>(&ran.out).ok().filter(|series| !series.is_empty())
        })
    }
}

fn promtool(arguments: &str) -> Command {
    let mut command = Command::new("promtool");
    command.args(arguments.split(' '));
    command
}

/// The queries of the panels and the variables, with every instance and user chosen.
fn dashboard_queries() -> Vec<(String, String)> {
    let text = std::fs::read_to_string(format!("{ROOT}/assets/fleet/dashboard.json")).unwrap();
    let dashboard: Value =
        serde_json::from_str(&text.replace("$instance", ".*").replace("$user", ".*")).unwrap();
    let string = |value: &Value| value.as_str().unwrap().to_owned();
    let mut queries = Vec::new();
    for panel in dashboard["panels"].as_array().unwrap() {
        let targets = panel["targets"].as_array().unwrap();
        queries.extend(targets.iter().map(|target| (string(&panel["title"]), string(&target["expr"]))));
    }
    for variable in dashboard["templating"]["list"].as_array().unwrap() {
        if let Some(arguments) = string(&variable["query"]).strip_prefix("label_values(") {
            let (metric, label) = arguments.trim_end_matches(')').split_once(", ").unwrap();
            queries.push((label.into(), format!("{metric}{{{label}!=\"\"}}")));
        }
    }
    queries
}

/// A machine of its own for an exporter: a directory with a scenario.
fn exporter_of(world: &World, name: &str, scenario: &str) -> Exporter {
    world.write(&format!("{name}/scenario"), scenario);
    Exporter::of(vramscope(SERVE).env("STANDIN_DIR", world.directory.join(name)))
}

#[test]
#[ignore = "needs Prometheus"]
fn the_alert_rules_pass_their_tests() {
    Ran::of(promtool("test rules tests/data/alerts.test.yml").current_dir(ROOT)).ok();
}

#[test]
#[ignore = "needs Prometheus"]
fn a_real_prometheus_answers_every_query_and_raises_every_alert() {
    within("two-gpus", |world| {
        dead_family(Job::plain);
        let _peeked = crate::peek::job("use((0, 0), (100, 300))");
        let mut idle =
            Job::attached("kept = Tensor(8 * MIB); Tensor(5 << 30); torch.cuda._totals[0]['ooms'] = 1");
        let exporters = [
            Exporter::start(),
            exporter_of(
                world,
                "second",
                "gpu uuid=GPU-11111111-2222-3333-4444-000000000002 minor=2 fan=30 throttle=4\n",
            ),
            exporter_of(world, "hung", "fault call=nvmlInit_v2 result=hang\n"),
        ];
        idle.run(
            "from vramscope._runtime.stdlib import time as clock; clock.monotonic = lambda: time.monotonic() + 100",
        );
        let mut second = vramscope("run --");
        second
            .arg(python())
            .env("STANDIN_DIR", world.directory.join("second"))
            .env("SLURM_JOB_ID", "\"\\\n{é}");
        let mut leaking = Job::puppet(&mut second, "losses = [Tensor(2 * MIB)]");
        leaking.run(crate::findings::LEAK);

        let prometheus = Prometheus::scraping(world, &exporters);
        prometheus.query("sum(up) == 3");
        for alert in ["Orphan", "MemoryGrowing", "IdleCache", "GpuUnreadable"] {
            prometheus.query(&format!("ALERTS{{alertname=\"Vramscope{alert}\"}}"));
        }
        let queries = dashboard_queries();
        assert!(queries.len() > 10);
        for (title, query) in queries {
            let expected = match &*title {
                "Could be reclaimed" => format!(" == {}", CONTEXT + 4096 * MIB + (5 << 30)),
                "Unreadable machines" => " == 1".into(),
                _ => String::new(),
            };
            prometheus.query(&(query + &expected));
        }
        let labelled = prometheus.query("vramscope_process_memory_live_bytes{slurm_job!=\"\"}");
        assert_eq!(labelled[0]["metric"]["slurm_job"], "\"\\\\n{é}");

        for exporter in &exporters {
            let page = std::fs::File::open(world.write("page", &exporter.scrape().0)).unwrap();
            let checked = promtool("check metrics").stdin(page).output().unwrap();
            assert!(checked.status.success(), "{}", String::from_utf8_lossy(&checked.stderr));
        }
        signal(exporters[1].child.id(), rustix::process::Signal::TERM);
        prometheus.query("ALERTS{alertname=\"VramscopeDown\"}");
    });
}
