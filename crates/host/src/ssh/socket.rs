//! Runs a libssh2 session over any async stream, by giving it buffers in place of a socket.
//!
//! On a socket of its own, libssh2 may send half a packet, and then every other call fails until the same call is
//! repeated. Here a send always succeeds whole, so channels are independent, and a tunnel is as good as a socket.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::fs::File;
use std::future::poll_fn;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use orbiter_engine::shell::ShellStream;
use parking_lot::Mutex;
use ssh2::{ErrorCode, Session};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// How many bytes may be buffered in either direction before their source is held back.
const BACKLOG: usize = 256 * 1024;
const CALLBACK_SEND: c_int = 5;
const CALLBACK_RECV: c_int = 6;
const WOULD_BLOCK: ErrorCode = ErrorCode::Session(-37);

type Transfer = unsafe extern "C" fn(RawFd, *mut u8, usize, c_int, *mut *mut c_void) -> isize;

unsafe extern "C" {
    fn libssh2_session_callback_set2(session: *mut c_void, kind: c_int, callback: Transfer) -> *mut c_void;
    fn libssh2_session_abstract(session: *mut c_void) -> *mut *mut c_void;
}

#[derive(Default)]
struct Buffers {
    inbound: VecDeque<u8>,
    outbound: VecDeque<u8>,
    /// Makes libssh2 fail instead of wait, which it needs to free a session.
    abandoned: bool,
}

/// Stands in for libssh2's socket. The session owns it, and drops it only after its last callback.
struct SocketHandle {
    descriptor: RawFd,
    buffers: Mutex<Buffers>,
}

impl AsRawFd for SocketHandle {
    fn as_raw_fd(&self) -> RawFd {
        self.descriptor
    }
}

pub struct BufferedSocket {
    pub session: Session,
    handle: Arc<SocketHandle>,
    stream: Box<dyn ShellStream>,
}

impl BufferedSocket {
    pub fn new(stream: Box<dyn ShellStream>) -> anyhow::Result<Self> {
        let handle = Arc::new(SocketHandle { descriptor: placeholder()?, buffers: Mutex::default() });
        let mut session = Session::new()?;
        session.set_blocking(false);
        session.set_tcp_stream(handle.clone());
        let raw = std::ptr::from_mut(&mut *session.raw()).cast();
        // SAFETY: `raw` is a live session that no other thread knows yet. The callbacks have the signature that
        // libssh2.h gives them, and the session keeps the handle alive for as long as it can call them.
        unsafe {
            *libssh2_session_abstract(raw) = Arc::as_ptr(&handle).cast_mut().cast();
            libssh2_session_callback_set2(raw, CALLBACK_SEND, send);
            libssh2_session_callback_set2(raw, CALLBACK_RECV, receive);
            release_zeroed_pages(raw);
        }
        Ok(Self { session, handle, stream })
    }

    pub fn has_room(&self) -> bool {
        self.handle.buffers.lock().outbound.len() < BACKLOG
    }

    pub fn unread(&self) -> usize {
        self.handle.buffers.lock().inbound.len()
    }

    /// Moves bytes between buffers and stream, and returns whether any moved. The end of the stream is an error.
    pub fn exchange(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let mut buffers = self.handle.buffers.lock();
        let mut moved = false;
        while !buffers.outbound.is_empty() {
            let Poll::Ready(sent) = Pin::new(&mut self.stream).poll_write(cx, buffers.outbound.as_slices().0)? else {
                break;
            };
            buffers.outbound.drain(..sent);
            moved = true;
        }
        // Most connections are idle most of the time, so an empty buffer gives its memory back.
        if buffers.outbound.is_empty() {
            buffers.outbound.shrink_to_fit();
        }
        let mut buffer = [const { std::mem::MaybeUninit::uninit() }; 64 * 1024];
        let mut chunk = ReadBuf::uninit(&mut buffer);
        if buffers.inbound.len() < BACKLOG && Pin::new(&mut self.stream).poll_read(cx, &mut chunk)?.is_ready() {
            if chunk.filled().is_empty() {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the host closed the connection"));
            }
            buffers.inbound.extend(chunk.filled());
            moved = true;
        }
        Ok(moved)
    }

    /// Waits until bytes have moved, after which a call that would have blocked is worth repeating.
    pub async fn advance(&mut self) -> io::Result<()> {
        poll_fn(|cx| if self.exchange(cx)? { Poll::Ready(Ok(())) } else { Poll::Pending }).await
    }

    /// Repeats `call` until it no longer blocks. The outer error is the stream's.
    pub async fn complete<T>(
        &mut self,
        mut call: impl FnMut(&mut Session) -> Result<T, ssh2::Error>,
    ) -> io::Result<Result<T, ssh2::Error>> {
        loop {
            match ready(call(&mut self.session)).transpose() {
                Some(result) => return Ok(result),
                None => self.advance().await?,
            }
        }
    }
}

impl Drop for BufferedSocket {
    fn drop(&mut self) {
        self.handle.buffers.lock().abandoned = true;
    }
}

/// `None` if the call would have blocked.
pub fn ready<T>(result: Result<T, ssh2::Error>) -> Result<Option<T>, ssh2::Error> {
    match result {
        Err(error) if error.code() == WOULD_BLOCK => Ok(None),
        other => other.map(Some),
    }
}

/// A session holds two packet buffers of 35 kB, of which most connections use only the start. libssh2 fills them with
/// zeros, and so makes them resident. A page that is given back reads as zeros too.
///
/// # Safety
///
/// `allocation` comes from `malloc`, is initialised, and is not in use by another thread.
unsafe fn release_zeroed_pages(allocation: *mut c_void) {
    // SAFETY: only whole pages inside the allocation are released, and their content stays the same.
    unsafe {
        let page_size = libc::sysconf(libc::_SC_PAGESIZE).unsigned_abs() as usize;
        let bytes = std::slice::from_raw_parts(allocation.cast::<u8>(), libc::malloc_usable_size(allocation));
        let aligned = bytes.get(bytes.as_ptr().align_offset(page_size)..).unwrap_or_default();
        let zeros = vec![0; page_size];
        let pages: Vec<_> = aligned.chunks_exact(page_size).map(|page| (page.as_ptr(), page == zeros)).collect();
        for run in pages.chunk_by(|a, b| a.1 == b.1) {
            if let [(start, true), ..] = run {
                libc::madvise(start.cast_mut().cast(), run.len() * page_size, libc::MADV_DONTNEED);
            }
        }
    }
}

/// libssh2 needs a descriptor to set flags on. All sessions share one of /dev/null.
fn placeholder() -> io::Result<RawFd> {
    static DEV_NULL: OnceLock<File> = OnceLock::new();
    let file = File::open("/dev/null")?;
    Ok(DEV_NULL.get_or_init(|| file).as_raw_fd())
}

unsafe extern "C" fn send(to: RawFd, data: *mut u8, length: usize, flags: c_int, handle: *mut *mut c_void) -> isize {
    // SAFETY: libssh2 passes the pointer that `BufferedSocket::new` stored, and `length` readable bytes.
    let (handle, data) = unsafe { (&*(*handle).cast::<SocketHandle>(), std::slice::from_raw_parts(data, length)) };
    // libssh2 talks to the agent through the same callbacks.
    if to != handle.descriptor {
        // SAFETY: `data` is a valid slice.
        return or_errno(unsafe { libc::send(to, data.as_ptr().cast(), length, flags | libc::MSG_NOSIGNAL) });
    }
    let mut buffers = handle.buffers.lock();
    if buffers.abandoned {
        return -(libc::EPIPE as isize);
    }
    buffers.outbound.extend(data);
    length.cast_signed()
}

unsafe extern "C" fn receive(
    from: RawFd,
    buffer: *mut u8,
    length: usize,
    flags: c_int,
    handle: *mut *mut c_void,
) -> isize {
    // SAFETY: libssh2 passes the pointer that `BufferedSocket::new` stored.
    let handle = unsafe { &*(*handle).cast::<SocketHandle>() };
    if from != handle.descriptor {
        // SAFETY: libssh2 passes `length` writable bytes.
        return match or_errno(unsafe { libc::recv(from, buffer.cast(), length, flags) }) {
            // libssh2 would ask an agent that has gone away again and again.
            0 => -(libc::ECONNRESET as isize),
            other => other,
        };
    }
    let mut buffers = handle.buffers.lock();
    // SAFETY: this is the session's own receive buffer, which libssh2 zeroes when it makes the session.
    match buffers.inbound.read(unsafe { std::slice::from_raw_parts_mut(buffer, length) }) {
        Ok(count @ 1..) => count.cast_signed(),
        _ if buffers.abandoned => -(libc::ECONNRESET as isize),
        _ => -(libc::EAGAIN as isize),
    }
}

fn or_errno(result: isize) -> isize {
    if result >= 0 { result } else { -(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO) as isize) }
}
