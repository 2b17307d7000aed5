//! Ports of loopback, for the servers that tests start.

use std::net::{TcpListener, UdpSocket};

use tokio::net::TcpSocket;

/// Free TCP ports that no other test gets while this process lives.
pub fn free_ports<const N: usize>() -> [u16; N] {
    // The range lies below the NodePorts, and below the ports that Linux picks for a connection or a bind to port 0.
    std::array::from_fn(|_| (20_000..30_000).find(|port| reserve(*port)).expect("a free port"))
}

/// A UDP socket of the same number is the reservation, so it holds between processes and leaves the TCP port free.
fn reserve(port: u16) -> bool {
    let reservation = UdpSocket::bind(("127.0.0.1", port));
    let is_free = reservation.is_ok() && TcpListener::bind(("127.0.0.1", port)).is_ok();
    if is_free {
        std::mem::forget(reservation);
    }
    is_free
}

/// A port of loopback that refuses connections, and that nothing else can take while the socket lives.
pub fn closed_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let port = socket.local_addr().expect("it is bound").port();
    (socket, port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_reserved_once_although_nothing_listens_on_it() {
        let [port] = free_ports();
        assert!(!reserve(port));
    }
}
