//! Counts round trips: the time that 50 ms of delay adds to some work, over that delay.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use crate::daemon::Repo;
use crate::figures::{Figure, FigureTarget, medians};
use crate::fleet::{BenchFleet, files};
use crate::hosts::{converged_takeoff, round, start_daemon, takeoff};

const ONE_WAY: Duration = Duration::from_millis(25);
static IS_SLOW: AtomicBool = AtomicBool::new(false);

pub fn run() -> Vec<Figure> {
    let fleet = BenchFleet::start(1);
    let link = [relay(fleet.hosts[0])];
    let mut figures =
        vec![Figure::plain("round trips of ssh true", trips(|| fleet.ssh_true(&link)), FigureTarget::None)];
    for count in [20, 500] {
        fleet.wipe();
        let repo = Repo::new(&fleet.tree(&link, &files(count, 0)).to_string());
        takeoff(&repo);
        fleet.assert_done(1, &files(count, 0));
        let work = |what: &str| format!("round trips of a converged {what}, {count} files");
        figures.push(Figure::plain(&work("takeoff"), trips(|| converged_takeoff(&repo)), FigureTarget::None));
        let daemon = start_daemon(&repo);
        figures.push(Figure::plain(&work("daemon round"), trips(|| round(&daemon)), FigureTarget::AtMost(1.0)));
        daemon.stop();
    }
    figures
}

fn trips(work: impl Fn() -> f64) -> f64 {
    let [fast, slow] = medians(5, |_| {
        [true, false].map(|is_fast| {
            IS_SLOW.store(!is_fast, Ordering::SeqCst);
            work()
        })
    });
    IS_SLOW.store(false, Ordering::SeqCst);
    ((slow - fast) / (2 * ONE_WAY).as_secs_f64()).round()
}

/// A port on loopback that leads to `host`. It stands in for netem, which not every kernel has.
fn relay(host: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let address = listener.local_addr().expect("it is bound");
    spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(host).expect("the host is up");
            forward(&near, &far);
            forward(&far, &near);
        }
    });
    address
}

fn forward(from: &TcpStream, to: &TcpStream) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().expect("a descriptor"));
    to.set_nodelay(true).expect("it is TCP");
    let (sender, in_flight) = mpsc::channel();
    spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let arrival = Instant::now() + ONE_WAY * u32::from(IS_SLOW.load(Ordering::SeqCst));
            let _ = sender.send((arrival, buffer[..count].to_vec()));
        }
    });
    spawn(move || {
        for (arrival, bytes) in in_flight {
            sleep(arrival.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&bytes);
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}
