//! A pseudo-terminal.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::protocol::stream::Size;

/// Our side of a terminal. Its programs get SIGHUP when the last clone is dropped.
#[derive(Clone)]
pub struct Terminal(Arc<AsyncFd<File>>);

impl Terminal {
    /// Also returns the side that programs get.
    pub fn open(size: Size) -> io::Result<(Self, OwnedFd)> {
        let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
        rustix::io::fcntl_setfd(&ours, rustix::io::FdFlags::CLOEXEC)?;
        grantpt(&ours).and_then(|()| unlockpt(&ours))?;
        let theirs = rustix::fs::open(
            ptsname(&ours, Vec::new())?,
            OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        // So that Backspace removes a whole character.
        let mut modes = termios::tcgetattr(&theirs)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        // SAFETY: the file owns its descriptor, and is never replaced.
        let terminal = Self(Arc::new(unsafe { AsyncFd::register(File::from(ours)) }?));
        terminal.resize(size);
        Ok((terminal, theirs))
    }

    pub fn resize(&self, size: Size) {
        let _ = termios::tcsetwinsize(
            &*self.0,
            Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
        );
    }
}

impl AsyncRead for Terminal {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut ready = ready!(self.0.poll_read_ready(context))?;
            if let Ok(read) = ready.try_io(|file| file.get_ref().read(buffer.initialize_unfilled()))
            {
                return Poll::Ready(read.map(|len| buffer.advance(len)));
            }
        }
    }
}

impl AsyncWrite for Terminal {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.0.poll_write_ready(context))?;
            // A terminal whose programs are gone is always ready, and would be tried for ever.
            if ready.ready().is_write_closed() {
                return Poll::Ready(Ok(0));
            } else if let Ok(written) = ready.try_io(|file| file.get_ref().write(data)) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
