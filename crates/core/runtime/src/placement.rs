//! Where a model's runs take place.
//!
//! A *replica* takes one run at a time into each of its *stages*, and each stage has cores of its
//! own. The caller's thread carries its run from stage to stage; the run's memory stays where it
//! is. So there is one plan and one copy of the weights however the cores are divided, and each
//! stage's caches hold only the weights of its own steps.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::topology::Cores;
use parking_lot::{Condvar, FairMutex, FairMutexGuard, Mutex};
use schwann_ir::EvalError;

use crate::Limits;
use crate::thread_pool::{PoolGuard, ThreadPool};

/// How long a waiting run takes to notice that it should stop.
const PATIENCE: Duration = Duration::from_millis(5);

/// The cores of a model, and who is on them.
pub struct Placement {
    whole: Arc<ThreadPool>,
    /// Empty if the cores are not divided. Any number of runs may then share them.
    replicas: Vec<Vec<Stage>>,
    traffic: Mutex<Traffic>,
    has_moved: Condvar,
}

#[derive(Default)]
struct Traffic {
    /// For each replica, the runs in it.
    loads: Vec<usize>,
    /// The threads that wait for one. Without an order, a thread that has just left would come back
    /// ahead of them.
    line: VecDeque<ThreadId>,
}

struct Stage {
    team: Arc<ThreadPool>,
    turn: FairMutex<()>,
}

impl Placement {
    /// On `cores`, or wherever the process may run. `replicas` has the cores of each stage of each,
    /// or nothing.
    pub fn new(cores: Option<Cores>, replicas: &[&[Cores]]) -> Self {
        let stage = |cores: &Cores| Stage {
            team: ThreadPool::on(Some(cores.clone())),
            turn: FairMutex::new(()),
        };
        Self {
            whole: ThreadPool::on(cores),
            replicas: replicas
                .iter()
                .map(|stages| stages.iter().map(stage).collect())
                .collect(),
            traffic: Mutex::new(Traffic {
                loads: vec![0; replicas.len()],
                ..Traffic::default()
            }),
            has_moved: Condvar::new(),
        }
    }

    /// Puts the calling thread on all of the cores, for work that is not a run.
    pub fn join(&self) -> PoolGuard {
        self.whole.enter()
    }

    /// The cores of each stage of each replica, or of the whole; none if it runs wherever the
    /// process may.
    pub fn groups(&self) -> Vec<&Cores> {
        let stages = self.replicas.iter().flatten().map(|stage| &stage.team);
        let teams = stages.chain(self.replicas.is_empty().then_some(&self.whole));
        teams.filter_map(|team| team.cores.as_ref()).collect()
    }

    /// At least one.
    pub fn replicas(&self) -> usize {
        self.replicas.len().max(1)
    }

    /// The stages of a replica.
    pub fn stages(&self) -> usize {
        self.replicas.first().map_or(1, Vec::len)
    }

    /// How many runs it takes to keep all cores busy.
    pub fn width(&self) -> usize {
        self.replicas() * self.stages()
    }

    /// How many more runs could be under way now.
    pub fn vacancies(&self) -> usize {
        let traffic = self.traffic.lock();
        self.width()
            .saturating_sub(traffic.loads.iter().sum::<usize>() + traffic.line.len())
    }

    /// Waits for the emptiest replica to have room, and takes the calling thread to its first
    /// stage.
    pub(crate) fn admit(&self, limits: &Limits) -> Result<Passage<'_>, EvalError> {
        if self.replicas.is_empty() {
            return Ok(Passage {
                placement: self,
                replica: None,
                stage: 0,
                stay: Some((self.whole.enter(), None)),
            });
        }
        let mut passage = Passage {
            placement: self,
            replica: Some(self.enter_replica(limits)?),
            stage: 0,
            stay: None,
        };
        passage.go_to(0, limits).map(|()| passage)
    }

    fn enter_replica(&self, limits: &Limits) -> Result<usize, EvalError> {
        thread_local! {
            static LAST: Cell<usize> = const { Cell::new(0) };
        }
        let mut traffic = self.traffic.lock();
        let own = thread::current().id();
        traffic.line.push_back(own);
        let outcome = loop {
            // A thread that returns to its replica need not move, and finds its caches warm.
            let loads = traffic.loads.iter().copied().enumerate();
            let emptiest = loads.min_by_key(|&(replica, load)| (load, replica != LAST.get()));
            if let Some((replica, _)) =
                emptiest.filter(|&(_, load)| load < self.stages() && traffic.line[0] == own)
            {
                traffic.loads[replica] += 1;
                LAST.set(replica);
                break Ok(replica);
            }
            if let Err(error) = limits.check() {
                break Err(error);
            }
            self.has_moved.wait_for(&mut traffic, PATIENCE);
        };
        traffic.line.retain(|&other| other != own);
        self.has_moved.notify_all();
        outcome
    }
}

impl Default for Placement {
    fn default() -> Self {
        Self::new(None, &[])
    }
}

/// One run's way through a placement.
pub(crate) struct Passage<'a> {
    placement: &'a Placement,
    replica: Option<usize>,
    stage: usize,
    stay: Option<(PoolGuard, Option<FairMutexGuard<'a, ()>>)>,
}

impl Passage<'_> {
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
    pub fn go_to(&mut self, stage: usize, limits: &Limits) -> Result<(), EvalError> {
        let Some(replica) = self
            .replica
            .filter(|_| self.stay.is_none() || stage != self.stage)
        else {
            return Ok(());
        };
        let Stage { team, turn } = &self.placement.replicas[replica][stage];
        self.stay = None;
        self.stage = stage;
        let membership = team.enter();
        loop {
            if let Some(turn) = turn.try_lock_for(PATIENCE) {
                self.stay = Some((membership, Some(turn)));
                return Ok(());
            }
            limits.check()?;
        }
    }
}

impl Drop for Passage<'_> {
    fn drop(&mut self) {
        self.stay = None;
        if let Some(replica) = self.replica {
            self.placement.traffic.lock().loads[replica] -= 1;
            self.placement.has_moved.notify_all();
        }
    }
}
