//! Placement: which cores a model's runs use.
//!
//! Each replica, or each pipeline stage of a replica, has its own cores and thread pool, and runs
//! one request at a time. The caller's thread carries its run from stage to stage, and the run's
//! memory stays where it is. So there is one plan and one copy of the weights however the cores are
//! divided, and each stage's caches hold only the weights of its own steps.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::{Condvar, FairMutex, FairMutexGuard, Mutex};

use crate::thread_pool::{PoolGuard, ThreadPool};
use crate::topology::Cores;
use crate::{Cancellation, RunError};

/// How long a waiting run takes to notice that it should stop.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The cores of a model, and the runs that are using them.
pub struct Placement {
    whole: Arc<ThreadPool>,
    /// Empty if the cores are not divided. Any number of runs may then share them.
    replicas: Vec<Vec<Stage>>,
    admission: Mutex<Admission>,
    has_changed: Condvar,
}

#[derive(Default)]
struct Admission {
    /// For each replica, the runs in it.
    loads: Vec<usize>,
    /// The threads that wait for a replica. Without an order, a thread that has just left would
    /// come back ahead of them.
    queue: VecDeque<ThreadId>,
}

struct Stage {
    pool: Arc<ThreadPool>,
    lock: FairMutex<()>,
}

impl Placement {
    /// On `cores`, or wherever the process may run. `replicas` has the cores of each stage of each,
    /// or nothing.
    pub fn new(cores: Option<Cores>, replicas: &[&[Cores]]) -> Self {
        let stage = |cores: &Cores| Stage {
            pool: ThreadPool::on(Some(cores.clone())),
            lock: FairMutex::new(()),
        };
        Self {
            whole: ThreadPool::on(cores),
            replicas: replicas
                .iter()
                .map(|stages| stages.iter().map(stage).collect())
                .collect(),
            admission: Mutex::new(Admission {
                loads: vec![0; replicas.len()],
                ..Admission::default()
            }),
            has_changed: Condvar::new(),
        }
    }

    /// Puts the calling thread on all of the cores, for work that is not a run.
    pub fn enter(&self) -> PoolGuard {
        self.whole.enter()
    }

    /// The cores of each stage of each replica, or of the whole; none if it runs wherever the
    /// process may.
    pub fn groups(&self) -> Vec<&Cores> {
        let stages = self.replicas.iter().flatten().map(|stage| &stage.pool);
        let pools = stages.chain(self.replicas.is_empty().then_some(&self.whole));
        pools.filter_map(|pool| pool.cores.as_ref()).collect()
    }

    /// The number of replicas, which is at least one.
    pub fn replicas(&self) -> usize {
        self.replicas.len().max(1)
    }

    /// The number of pipeline stages in a replica.
    pub fn stages(&self) -> usize {
        self.replicas.first().map_or(1, Vec::len)
    }

    /// How many runs it takes to keep all cores busy.
    pub fn concurrency(&self) -> usize {
        self.replicas() * self.stages()
    }

    /// How many more runs could be under way now.
    pub fn vacancies(&self) -> usize {
        let admission = self.admission.lock();
        self.concurrency()
            .saturating_sub(admission.loads.iter().sum::<usize>() + admission.queue.len())
    }

    /// Waits for the emptiest replica to have room, and takes the calling thread to its first
    /// stage.
    pub(crate) fn admit(
        &self,
        cancellation: &Cancellation,
    ) -> Result<PlacementGuard<'_>, RunError> {
        if self.replicas.is_empty() {
            return Ok(PlacementGuard {
                placement: self,
                replica: None,
                stage: 0,
                held: Some((self.whole.enter(), None)),
            });
        }
        let mut guard = PlacementGuard {
            placement: self,
            replica: Some(self.enter_replica(cancellation)?),
            stage: 0,
            held: None,
        };
        guard.go_to(0, cancellation).map(|()| guard)
    }

    fn enter_replica(&self, cancellation: &Cancellation) -> Result<usize, RunError> {
        thread_local! {
            static LAST: Cell<usize> = const { Cell::new(0) };
        }
        let mut admission = self.admission.lock();
        let own = thread::current().id();
        admission.queue.push_back(own);
        let outcome = loop {
            // A thread that returns to its replica need not move, and finds its caches warm.
            let loads = admission.loads.iter().copied().enumerate();
            let emptiest = loads.min_by_key(|&(replica, load)| (load, replica != LAST.get()));
            if let Some((replica, _)) =
                emptiest.filter(|&(_, load)| load < self.stages() && admission.queue[0] == own)
            {
                admission.loads[replica] += 1;
                LAST.set(replica);
                break Ok(replica);
            }
            if let Err(error) = cancellation.check() {
                break Err(error);
            }
            self.has_changed.wait_for(&mut admission, POLL_INTERVAL);
        };
        admission.queue.retain(|&other| other != own);
        self.has_changed.notify_all();
        outcome
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self::new(None, &[])
    }
}

/// A run's hold on a replica, and on one of its stages at a time.
pub(crate) struct PlacementGuard<'a> {
    placement: &'a Placement,
    replica: Option<usize>,
    stage: usize,
    held: Option<(PoolGuard, Option<FairMutexGuard<'a, ()>>)>,
}

impl PlacementGuard<'_> {
    pub fn replica(&self) -> usize {
        self.replica.unwrap_or(0)
    }

    pub fn stage(&self) -> usize {
        self.stage
    }

    pub fn stages(&self) -> usize {
        self.placement.stages()
    }

    /// Leaves the present stage before it waits for the next, so that runs cannot block each other.
    pub fn go_to(&mut self, stage: usize, cancellation: &Cancellation) -> Result<(), RunError> {
        let Some(replica) = self
            .replica
            .filter(|_| self.held.is_none() || stage != self.stage)
        else {
            return Ok(());
        };
        let Stage { pool, lock } = &self.placement.replicas[replica][stage];
        self.held = None;
        self.stage = stage;
        let pool_guard = pool.enter();
        loop {
            if let Some(lock) = lock.try_lock_for(POLL_INTERVAL) {
                self.held = Some((pool_guard, Some(lock)));
                return Ok(());
            }
            cancellation.check()?;
        }
    }
}

impl Drop for PlacementGuard<'_> {
    fn drop(&mut self) {
        self.held = None;
        if let Some(replica) = self.replica {
            self.placement.admission.lock().loads[replica] -= 1;
            self.placement.has_changed.notify_all();
        }
    }
}
