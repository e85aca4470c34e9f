//! Joins the job that `mpiexec` or `srun` has started, and leaves it when the process ends.
#![allow(unsafe_code)]

mod library;
mod network;

use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{env, process, ptr};

use library::{ERRORS_RETURN, Functions, THREAD_SERIALIZED, WORLD};
pub(crate) use network::Network;
use parking_lot::Mutex;

use crate::inbox::Inbox;
use crate::rank::Transport;
use crate::{Error, Rank};

/// The variable that names the library.
pub(crate) const LIBRARY: &str = "SCHWANN_MPI_LIBRARY";
/// The variables in which the launchers of MPICH, Open MPI and Slurm state the number of processes
/// and this one's rank.
const LAUNCHERS: [[&str; 2]; 3] = [
    ["PMI_SIZE", "PMI_RANK"],
    ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
];

struct Membership {
    rank: Arc<Rank>,
    network: Arc<Network>,
    progress_thread: Mutex<Option<JoinHandle<()>>>,
    /// The id of the process that joined. A forked child is no member.
    process: u32,
}

static MEMBERSHIP: OnceLock<Result<Membership, Error>> = OnceLock::new();

/// This process's rank, if a launcher has started it as one of several. The first call waits for
/// all of them.
pub fn launched() -> Result<Option<Arc<Rank>>, Error> {
    let stated = LAUNCHERS.iter().find_map(|[size, rank]| {
        Some((
            env::var(size).ok()?.parse::<usize>().ok()?,
            env::var(rank).ok()?,
        ))
    });
    let Some((count, index)) = stated.filter(|&(count, _)| count > 1) else {
        return Ok(None);
    };
    let membership = MEMBERSHIP.get_or_init(|| join(count, index));
    membership
        .as_ref()
        .map(|own| Some(own.rank.clone()))
        .map_err(Error::clone)
}

fn join(count: usize, stated_index: String) -> Result<Membership, Error> {
    let mpi = Functions::load()?;
    let timeout = crate::timeout()?;
    let inbox = Arc::new(Inbox::new(count));
    let (report, outcome) = mpsc::channel();
    let own_inbox = inbox.clone();
    // Initializing has no timeout of its own.
    let progress_thread = thread::Builder::new()
        .name("schwann-mpi".into())
        .spawn(move || {
            let joined = initialize(&mpi, count)
                .map(|index| (index, Arc::new(Network::new(mpi, own_inbox))));
            if let (Ok(()), Ok((_, network))) = (report.send(joined.clone()), joined) {
                network.run_progress_loop();
            }
        });
    let progress_thread = Mutex::new(Some(
        progress_thread.map_err(|error| Error::Transport(error.to_string()))?,
    ));
    let outcome = outcome.recv_timeout(timeout);
    // Registered after initializing, so that it runs before any exit handlers of the library.
    schwann_os::process::at_exit(leave_at_exit);
    let (index, network) = outcome.map_err(|_| Error::Alone {
        own: stated_index,
        waited: timeout,
    })??;
    let rank = Arc::new(Rank::new(
        index,
        count,
        inbox,
        Transport::Mpi(network.clone()),
        timeout,
    ));
    Ok(Membership {
        rank,
        network,
        progress_thread,
        process: process::id(),
    })
}

/// Initializes MPI, and returns this process's rank.
fn initialize(mpi: &Functions, count: usize) -> Result<usize, Error> {
    let [mut is_initialized, mut level, mut index, mut size] = [0; 4];
    // SAFETY: the calls come in the order that the standard asks for, with places for their
    // results.
    unsafe {
        mpi.check((mpi.initialized)(&mut is_initialized))?;
        if is_initialized != 0 {
            return Err(Error::Transport(
                "something else in this process uses it already".into(),
            ));
        }
        mpi.check((mpi.init)(
            ptr::null_mut(),
            ptr::null_mut(),
            THREAD_SERIALIZED,
            &mut level,
        ))?;
        mpi.check((mpi.set_error_handler)(WORLD, ERRORS_RETURN))?;
        mpi.check((mpi.rank)(WORLD, &mut index))?;
        mpi.check((mpi.size)(WORLD, &mut size))?;
    }
    if level < THREAD_SERIALIZED {
        Err(Error::Library(
            "the library takes calls from only one thread".into(),
        ))
    } else if size as usize != count {
        Err(Error::Library(format!(
            "the library finds {size} of the launcher's {count} processes, so the two do not go together"
        )))
    } else {
        Ok(index as usize)
    }
}

fn leave_at_exit(has_failed: bool) {
    let own = match MEMBERSHIP.get() {
        Some(Ok(own)) if own.process == process::id() => own,
        Some(Err(error @ Error::Alone { .. })) => return thread::sleep(grace_after(Some(error))),
        _ => return,
    };
    own.rank.leave();
    if own.rank.wait_for_others_to_leave(has_failed) {
        own.network.close();
        _ = own.progress_thread.lock().take().map(JoinHandle::join);
    } else {
        thread::sleep(grace_after(own.rank.breakdown.get()));
        own.network.abort();
    }
}

/// How long a failing rank waits before it aborts, so that the others can report their errors. The
/// launcher ends all ranks with the first that fails.
fn grace_after(error: Option<&Error>) -> Duration {
    match error {
        // Another may have begun to wait later, and would look like the culprit if it were cut
        // short.
        Some(Error::Alone { waited, .. } | Error::Silent { waited, .. }) => {
            Duration::from_secs(30).min(*waited)
        }
        _ => Duration::from_secs(1),
    }
}
