//! Moves messages between inboxes through MPI.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::library::{ANY_SOURCE, BYTE, Functions, Handle, Status, WORLD};
use crate::inbox::Inbox;
use crate::{Error, Message};

/// All messages have one tag, so MPI keeps them in order.
const TAG: i32 = 0;

pub(crate) struct Network {
    mpi: Functions,
    inbox: Arc<Inbox>,
    /// Every call of MPI is made under this lock.
    requests: Mutex<Requests>,
    has_work: Condvar,
}

#[derive(Default)]
struct Requests {
    /// MPI has the address of each of these messages until its request is done.
    outgoing: Vec<(Handle, Message)>,
    incoming: VecDeque<(usize, Handle, Message)>,
    /// The first error, after which MPI is not called again.
    failure: Option<Error>,
    is_closing: bool,
}

impl Network {
    /// MPI must have been initialized.
    pub(super) fn new(mpi: Functions, inbox: Arc<Inbox>) -> Self {
        Self {
            mpi,
            inbox,
            requests: Mutex::default(),
            has_work: Condvar::new(),
        }
    }

    pub fn send(&self, to: usize, mut message: Message) {
        let mut requests = self.requests.lock();
        _ = self.guarded(&mut requests, |requests| {
            let bytes = message.whole();
            let mut request = 0;
            // SAFETY: the bytes stay where they are until the request is done.
            self.mpi.check(unsafe {
                (self.mpi.send)(
                    bytes.as_ptr(),
                    bytes.len() as i64,
                    BYTE,
                    to as i32,
                    TAG,
                    WORLD,
                    &mut request,
                )
            })?;
            requests.outgoing.push((request, message));
            self.retire_sent(requests)
        });
        if !requests.outgoing.is_empty() {
            self.has_work.notify_one();
        }
    }

    /// Starts to receive all that has been sent to this rank, and delivers the complete messages.
    pub fn progress(&self) -> Result<(), Error> {
        self.guarded(&mut self.requests.lock(), |requests| self.advance(requests))
    }

    pub fn is_receiving(&self) -> bool {
        !self.requests.lock().incoming.is_empty()
    }

    /// Keeps large messages moving while the rank computes, until [`Self::close`]. It must be on
    /// the thread that initialized MPI.
    pub(super) fn run_progress_loop(&self) {
        const PAUSE: Duration = Duration::from_millis(1);
        let mut requests = self.requests.lock();
        loop {
            let is_healthy = self
                .guarded(&mut requests, |requests| self.advance(requests))
                .is_ok();
            if is_healthy && !(requests.outgoing.is_empty() && requests.incoming.is_empty()) {
                self.has_work.wait_for(&mut requests, PAUSE);
            } else if requests.is_closing {
                _ = self.guarded(&mut requests, |_| {
                    // SAFETY: no request is open.
                    self.mpi.check(unsafe { (self.mpi.finalize)() })
                });
                requests.failure = Some(Error::Transport("the process is ending".into()));
                return;
            } else {
                self.has_work.wait(&mut requests);
            }
        }
    }

    pub(super) fn close(&self) {
        self.requests.lock().is_closing = true;
        self.has_work.notify_one();
    }

    /// Ends all processes of the job.
    pub(super) fn abort(&self) {
        let _lock = self.requests.lock();
        // SAFETY: it takes only numbers.
        unsafe { (self.mpi.abort)(WORLD, 1) };
    }

    fn guarded(
        &self,
        requests: &mut Requests,
        work: impl FnOnce(&mut Requests) -> Result<(), Error>,
    ) -> Result<(), Error> {
        requests
            .failure
            .clone()
            .map_or_else(|| work(requests), Err)
            .inspect_err(|error| requests.failure = Some(error.clone()))
    }

    fn advance(&self, requests: &mut Requests) -> Result<(), Error> {
        let mpi = &self.mpi;
        loop {
            let mut is_there = 0;
            let mut matched = 0;
            let mut status = Status::default();
            let mut len = 0;
            let mut request = 0;
            // SAFETY: the message gets the length that MPI states, and stays where it is until the
            // request is done.
            unsafe {
                mpi.check((mpi.probe)(
                    ANY_SOURCE,
                    TAG,
                    WORLD,
                    &mut is_there,
                    &mut matched,
                    &mut status,
                ))?;
                if is_there == 0 {
                    break;
                }
                mpi.check((mpi.count)(&status, BYTE, &mut len))?;
                let mut message = Message::with_header(len as usize);
                mpi.check((mpi.receive)(
                    message.whole().as_mut_ptr(),
                    len,
                    BYTE,
                    &mut matched,
                    &mut request,
                ))?;
                requests
                    .incoming
                    .push_back((status.source as usize, request, message));
            }
        }
        // A rank's messages are delivered in order, and one that is stuck holds up no other rank's.
        let mut place = 0;
        let mut unfinished = Vec::new();
        while let Some((from, request, _)) = requests.incoming.get_mut(place) {
            if unfinished.contains(from) || !self.is_done(request)? {
                unfinished.push(*from);
                place += 1;
            } else if let Some((from, _, message)) = requests.incoming.remove(place) {
                self.inbox.deliver(from, message);
            }
        }
        self.retire_sent(requests)
    }

    fn retire_sent(&self, requests: &mut Requests) -> Result<(), Error> {
        for place in (0..requests.outgoing.len()).rev() {
            if self.is_done(&mut requests.outgoing[place].0)? {
                requests.outgoing.swap_remove(place);
            }
        }
        Ok(())
    }

    fn is_done(&self, request: &mut Handle) -> Result<bool, Error> {
        let mut is_done = 0;
        // SAFETY: the request is open.
        self.mpi
            .check(unsafe { (self.mpi.test)(request, &mut is_done, &mut Status::default()) })
            .map(|()| is_done != 0)
    }
}
