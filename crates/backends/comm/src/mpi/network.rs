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
    traffic: Mutex<Traffic>,
    has_work: Condvar,
}

#[derive(Default)]
struct Traffic {
    /// MPI has the address of each of these messages until its request is done.
    outgoing: Vec<(Handle, Message)>,
    incoming: VecDeque<(usize, Handle, Message)>,
    /// After this MPI is left alone.
    failure: Option<Error>,
    is_closing: bool,
}

impl Network {
    /// MPI has been initialized.
    pub(super) fn new(mpi: Functions, inbox: Arc<Inbox>) -> Self {
        Self {
            mpi,
            inbox,
            traffic: Mutex::default(),
            has_work: Condvar::new(),
        }
    }

    pub fn send(&self, to: usize, mut message: Message) {
        let mut traffic = self.traffic.lock();
        _ = self.guarded(&mut traffic, |traffic| {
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
            traffic.outgoing.push((request, message));
            self.retire_sent(traffic)
        });
        if !traffic.outgoing.is_empty() {
            self.has_work.notify_one();
        }
    }

    /// Starts to receive all that has been sent here, and delivers what is whole.
    pub fn progress(&self) -> Result<(), Error> {
        self.guarded(&mut self.traffic.lock(), |traffic| self.advance(traffic))
    }

    pub fn is_receiving(&self) -> bool {
        !self.traffic.lock().incoming.is_empty()
    }

    /// Keeps large messages moving while the rank computes, until [`Self::close`]. It must be on
    /// the thread that initialized MPI.
    pub(super) fn attend(&self) {
        const PAUSE: Duration = Duration::from_millis(1);
        let mut traffic = self.traffic.lock();
        loop {
            let is_sound = self
                .guarded(&mut traffic, |traffic| self.advance(traffic))
                .is_ok();
            if is_sound && !(traffic.outgoing.is_empty() && traffic.incoming.is_empty()) {
                self.has_work.wait_for(&mut traffic, PAUSE);
            } else if traffic.is_closing {
                // SAFETY: no request is open.
                _ = self.guarded(&mut traffic, |_| {
                    self.mpi.check(unsafe { (self.mpi.finalize)() })
                });
                traffic.failure = Some(Error::Transport("the process is ending".into()));
                return;
            } else {
                self.has_work.wait(&mut traffic);
            }
        }
    }

    pub(super) fn close(&self) {
        self.traffic.lock().is_closing = true;
        self.has_work.notify_one();
    }

    /// Ends all processes of the job.
    pub(super) fn abort(&self) {
        let _turn = self.traffic.lock();
        // SAFETY: it takes only numbers.
        unsafe { (self.mpi.abort)(WORLD, 1) };
    }

    fn guarded(
        &self,
        traffic: &mut Traffic,
        work: impl FnOnce(&mut Traffic) -> Result<(), Error>,
    ) -> Result<(), Error> {
        traffic
            .failure
            .clone()
            .map_or_else(|| work(traffic), Err)
            .inspect_err(|error| traffic.failure = Some(error.clone()))
    }

    fn advance(&self, traffic: &mut Traffic) -> Result<(), Error> {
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
                traffic
                    .incoming
                    .push_back((status.source as usize, request, message));
            }
        }
        // A rank's messages are delivered in order, and one that is stuck holds up no other rank's.
        let mut place = 0;
        let mut unfinished = Vec::new();
        while let Some((from, request, _)) = traffic.incoming.get_mut(place) {
            if unfinished.contains(from) || !self.is_done(request)? {
                unfinished.push(*from);
                place += 1;
            } else if let Some((from, _, message)) = traffic.incoming.remove(place) {
                self.inbox.deliver(from, message);
            }
        }
        self.retire_sent(traffic)
    }

    fn retire_sent(&self, traffic: &mut Traffic) -> Result<(), Error> {
        for place in (0..traffic.outgoing.len()).rev() {
            if self.is_done(&mut traffic.outgoing[place].0)? {
                traffic.outgoing.swap_remove(place);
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
