//! A running `vramscope serve`, and scrapes of it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use crate::world::{vramscope, wait_for};

pub const SERVE: &str = "serve --listen 127.0.0.1:0 --interval 0.1 --idle 0.4";

pub struct Exporter {
    pub child: Child,
    pub address: String,
}

/// The body of a scrape.
#[derive(Debug)]
pub struct Page(pub String);

impl Exporter {
    pub fn start() -> Self {
        Self::of(&mut vramscope(SERVE))
    }

    pub fn of(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut said = String::new();
        BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
        let address = said.strip_prefix("vramscope: serving http://").and_then(|rest| rest.split('/').next());
        Self { address: address.expect(&said).into(), child }
    }

    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(&self.address).unwrap()
    }

    /// The whole response to a request such as `GET /`.
    pub fn ask(&self, request: &str) -> String {
        let (mut stream, mut response) = (self.connect(), String::new());
        stream.write_all(format!("{request} HTTP/1.1\r\nHost: {}\r\n\r\n", self.address).as_bytes()).unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    pub fn scrape(&self) -> Page {
        let response = self.ask("GET /metrics");
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        Page(response.split_once("\r\n\r\n").unwrap().1.into())
    }

    #[track_caller]
    pub fn when(&self, condition: impl Fn(&Page) -> bool) -> Page {
        wait_for(|| Some(self.scrape()).filter(&condition))
    }
}

impl Page {
    /// The value of the first series of this name that has these labels, written as `gpu=0 kind=orphan`.
    pub fn get(&self, name: &str, labels: &str) -> Option<u64> {
        let is_wanted = |line: &&str| {
            let line = line.replace('"', "");
            let mut parts = line.split(['{', ',', '}', ' ']);
            parts.next() == Some(&format!("vramscope_{name}"))
                && labels.split_whitespace().all(|label| parts.clone().any(|part| part == label))
        };
        self.0.lines().find(is_wanted).map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    pub fn of(&self, pid: u32, name: &str) -> Option<u64> {
        self.get(&format!("process_{name}"), &format!("pid={pid}"))
    }
}
