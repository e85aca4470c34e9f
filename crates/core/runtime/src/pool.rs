//! Worker threads, in teams. All models that run on the same cores share a team, which ends with
//! the last of them.
//!
//! A run borrows idle workers once, for its whole length. Afterwards they spin briefly, in case
//! another run follows, and then park. They are kept to the team's cores, if it has any, but never
//! to a single one of them.
#![allow(unsafe_code)]

use std::cell::{RefCell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{mem, process};

use crate::topology::{Confinement, Cores, confine};
use smallvec::SmallVec;

use crate::openmp::OpenMp;
use crate::{available_cores, lock, try_lock};

/// Long enough to bridge the caller's work between two requests; waking a parked thread costs tens
/// of microseconds.
const SPIN: Duration = Duration::from_micros(500);

pub(crate) type Task<'a> = dyn Fn(usize) + Sync + 'a;

thread_local! {
    // Without a destructor, so that it still serves while a program exits. Each membership puts
    // back what it found.
    static CURRENT: RefCell<ManuallyDrop<Option<Arc<Team>>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Calls `task(0)` on this thread, and `task(1)` up to `task(helpers)` on workers of the team that
/// it has joined, as far as any are free and start in time. So `task(0)` must be able to do
/// everything alone. Returns when all calls have.
pub(crate) fn with_helpers(helpers: usize, task: &Task) {
    let is_free =
        || CURRENT.with_borrow(|team| team.as_ref().is_some_and(|team| team.cores.is_none()));
    if let Some(lender) = OpenMp::lending(helpers).filter(|_| helpers > 0 && is_free()) {
        return lender.run(helpers, task);
    }
    let hire = |team: &Option<Arc<Team>>| {
        team.as_ref()
            .filter(|_| helpers > 0)
            .map(|team| team.hire(helpers))
    };
    let crew = Crew(CURRENT.with_borrow(|team| hire(team)).unwrap_or_default());
    // SAFETY: only the lifetime changes, and dropping `crew` waits until no worker can use the
    // task.
    let shared = unsafe { mem::transmute::<&Task, &'static Task<'static>>(task) };
    for (worker, seat) in crew.0.iter().zip(1..) {
        // SAFETY: the worker is hired by this thread, and does not read its offer before the state
        // says so.
        unsafe { *worker.desk.offer.get() = Some((shared, seat)) };
        worker.desk.state.store(OFFERED, Release);
        worker.thread.unpark();
    }
    task(0);
}

/// Gives each of `items` to `work`, on this thread and on workers of the run that it is in, up to
/// `threads` in all. A panic comes back on this thread.
pub fn for_each<T>(threads: usize, items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
    let helpers = threads
        .min(items.size_hint().1.unwrap_or(usize::MAX))
        .saturating_sub(1);
    let items = Mutex::new(items);
    let panic = Mutex::new(None);
    with_helpers(helpers, &|_| {
        let take_part = || std::iter::from_fn(|| lock(&items).next()).for_each(&work);
        _ = catch_unwind(AssertUnwindSafe(take_part))
            .map_err(|caught| *lock(&panic) = Some(caught));
    });
    if let Some(panic) = lock(&panic).take() {
        resume_unwind(panic);
    }
}

/// Waits for something that another running thread is about to do.
pub(crate) fn spin_until(mut is_done: impl FnMut() -> bool) {
    /// About 50 microseconds. Past that, the other thread may be waiting for this core.
    const SPINS: u32 = 2000;
    let mut spins = 0;
    while !is_done() {
        if spins < SPINS {
            spins += 1;
            std::hint::spin_loop();
        } else {
            thread::yield_now();
        }
    }
}

const IDLE: u8 = 0;
/// A caller has the worker, which is not running its task: not yet, or no longer.
const HIRED: u8 = 1;
const OFFERED: u8 = 2;
const RUNNING: u8 = 3;
const DISMISSED: u8 = 4;

#[repr(align(128))]
struct Desk {
    state: AtomicU8,
    offer: UnsafeCell<Option<(&'static Task<'static>, usize)>>,
}

// SAFETY: `offer` is written only in state `HIRED`, by the hirer, and read only in state `RUNNING`,
// by the worker.
unsafe impl Sync for Desk {}

impl Desk {
    fn advance(&self, from: u8, to: u8) -> bool {
        self.state.load(Relaxed) == from
            && self
                .state
                .compare_exchange(from, to, AcqRel, Relaxed)
                .is_ok()
    }

    fn serve(&self) {
        loop {
            let idle_since = Instant::now();
            spin_until(|| {
                while self.state.load(Relaxed) < OFFERED && idle_since.elapsed() > SPIN {
                    thread::park();
                }
                self.advance(OFFERED, RUNNING) || self.state.load(Relaxed) == DISMISSED
            });
            if self.state.load(Relaxed) == DISMISSED {
                return;
            }
            // SAFETY: the state is `RUNNING`.
            if let Some((task, seat)) = unsafe { *self.offer.get() } {
                // The task reports its own failures; the worker must live to release its hirer.
                _ = catch_unwind(AssertUnwindSafe(|| task(seat)));
            }
            self.state.store(HIRED, Release);
        }
    }
}

#[derive(Clone)]
struct Worker {
    desk: Arc<Desk>,
    thread: Thread,
}

/// Hired workers, which are released on drop.
struct Crew(SmallVec<[Worker; 16]>);

impl Drop for Crew {
    fn drop(&mut self) {
        for worker in &self.0 {
            spin_until(|| worker.desk.advance(OFFERED, IDLE) || worker.desk.advance(HIRED, IDLE));
        }
    }
}

/// The workers on one set of cores.
pub(crate) struct Team {
    /// Absent if it runs wherever the process may.
    pub cores: Option<Cores>,
    staff: Mutex<Staff>,
}

#[derive(Default)]
struct Staff {
    /// The process that they live in.
    process: u32,
    workers: Vec<Worker>,
    threads: Vec<JoinHandle<()>>,
    /// How many the cores have room for.
    room: usize,
}

/// A thread's stay in a team, during which it is on the team's cores and gets its help.
pub struct Membership {
    before: Option<Arc<Team>>,
    _confinement: Option<Confinement>,
}

impl Team {
    pub fn on(cores: Option<Cores>) -> Arc<Self> {
        static TEAMS: Mutex<Vec<Weak<Team>>> = Mutex::new(Vec::new());
        let new = |cores| {
            Arc::new(Self {
                cores,
                staff: Mutex::default(),
            })
        };
        let Some(mut teams) = try_lock(&TEAMS) else {
            return new(cores);
        };
        teams.retain(|team| team.strong_count() > 0);
        let known = teams
            .iter()
            .filter_map(Weak::upgrade)
            .find(|team| team.cores == cores);
        known.unwrap_or_else(|| {
            let team = new(cores);
            teams.push(Arc::downgrade(&team));
            team
        })
    }

    pub fn join(self: &Arc<Self>) -> Membership {
        Membership {
            before: make_current(Some(self.clone())),
            _confinement: self.cores.as_ref().map(confine),
        }
    }

    /// The caller is on the team's cores, so new workers are too.
    fn hire(&self, wanted: usize) -> SmallVec<[Worker; 16]> {
        let Some(mut staff) = try_lock(&self.staff) else {
            return SmallVec::new();
        };
        if staff.process != process::id() {
            // Threads do not survive a fork, so a child abandons its parent's.
            let fresh = Staff {
                process: process::id(),
                room: available_cores() - 1,
                ..Staff::default()
            };
            mem::forget(mem::replace(&mut *staff, fresh));
        }
        let idle = staff
            .workers
            .iter()
            .filter(|worker| worker.desk.advance(IDLE, HIRED));
        let mut hired: SmallVec<[Worker; 16]> = idle.take(wanted).cloned().collect();
        // Concurrent runs get workers of their own only while there are cores for them.
        while hired.len() < wanted && staff.workers.len() < wanted.max(staff.room) {
            let desk = Arc::new(Desk {
                state: AtomicU8::new(HIRED),
                offer: UnsafeCell::new(None),
            });
            let own = desk.clone();
            // If no thread can be made, the run goes on with fewer.
            let Ok(handle) = thread::Builder::new()
                .name("schwann".into())
                .spawn(move || own.serve())
            else {
                break;
            };
            staff.workers.push(Worker {
                desk,
                thread: handle.thread().clone(),
            });
            staff.threads.push(handle);
            hired.extend(staff.workers.last().cloned());
        }
        hired
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let staff = mem::take(self.staff.get_mut().unwrap_or_else(PoisonError::into_inner));
        if staff.process != process::id() {
            return mem::forget(staff);
        }
        for worker in &staff.workers {
            worker.desk.state.store(DISMISSED, Release);
            worker.thread.unpark();
        }
        for thread in staff.threads {
            _ = thread.join();
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        make_current(self.before.take());
    }
}

fn make_current(team: Option<Arc<Team>>) -> Option<Arc<Team>> {
    ManuallyDrop::into_inner(CURRENT.replace(ManuallyDrop::new(team)))
}
