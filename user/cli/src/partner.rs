//! Starting and ending the second process of `demo` and `bench`. Its death shows as a lost
//! connection.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::failure::{Failure, Kind, Result};

const EXIT_TIME: Duration = Duration::from_secs(2);

/// Dropping it ends the process.
pub(crate) struct Partner {
    process: Process,
    pub(crate) bench: SocketAddr,
    pub(crate) files: SocketAddr,
}

struct Process {
    child: Child,
    folder: Option<PathBuf>,
}

impl Partner {
    pub(crate) fn for_benchmarks(processor: Option<usize>) -> Result<Self> {
        Self::start(processor.map(|processor| format!("--cpu={processor}")))
    }

    pub(crate) fn for_rds() -> Result<Self> {
        Self::start(Some("--rds".into()))
    }

    /// It serves benchmarks only after the file.
    pub(crate) fn for_a_file_and_benchmarks() -> Result<Self> {
        Self::start(Some("--file".into()))
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.child.id()
    }

    /// Where it puts the file.
    pub(crate) fn folder(&self) -> PathBuf {
        self.process.folder.clone().unwrap_or_default()
    }

    /// Runs `work`, and names the partner's death if that is why it fails.
    pub(crate) fn attend(mut self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        work(&self).map_err(|failure| match self.process.end() {
            Some(status) if status.code().is_none() => {
                Failure::new(Kind::PeerLost, format!("the second process has died ({status})"))
            }
            _ => failure,
        })
    }

    fn start(option: Option<String>) -> Result<Self> {
        let failure = |error| Failure::io(Kind::Other, "start a second process", &error);
        let mut command = Command::new(std::env::current_exe().map_err(failure)?);
        command.args(["partner", "--json"]).args(option);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Process { child: command.spawn().map_err(failure)?, folder: None };

        // The pipe stays open, or the partner would take its last words to standard error.
        let stdout = process.child.stdout.as_mut().expect("it is piped");
        let line = BufReader::new(stdout).lines().next().transpose().map_err(failure)?;
        let said: Value = line.and_then(|line| line.parse().ok()).unwrap_or_default();
        process.folder = said["folder"].as_str().map(|name| std::env::temp_dir().join(name));
        let ip = said["address"].as_str().and_then(|ip| ip.parse().ok());
        let ip = ip.unwrap_or(Ipv4Addr::LOCALHOST);
        let address = |service: &str| {
            let port = said[service].as_u64().and_then(|port| u16::try_from(port).ok());
            port.map(|port| SocketAddr::from((ip, port))).ok_or_else(|| {
                failure(io::Error::other(said["message"].as_str().unwrap_or("it ended at once")))
            })
        };
        Ok(Self { bench: address("bench")?, files: address("files")?, process })
    }
}

impl Process {
    /// Asks it to end, and waits a while for that.
    fn end(&mut self) -> Option<ExitStatus> {
        drop(self.child.stdin.take());
        let start = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if start.elapsed() < EXIT_TIME => thread::sleep(Duration::from_millis(5)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.end().is_none() {
            let _ = self.child.kill().and_then(|()| self.child.wait());
        }
        // It is gone already, unless the partner was killed.
        let _ = self.folder.as_ref().map(std::fs::remove_dir_all);
    }
}
