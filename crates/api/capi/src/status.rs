//! Failures, panics included, as a status and a message.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use schwann::ErrorKind;

/// How a call ended. Later releases may add to these.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum SchwannStatus {
    /// The call succeeded.
    Ok = 0,
    /// A pointer is null, or an option or a variable of the environment cannot be used.
    BadArgument = 1,
    /// The model or a library of operators is missing, damaged or unsupported.
    BadModel = 2,
    /// The tensors or the prompt do not suit the model.
    BadInput = 3,
    /// The system refused memory, a file or cores.
    NoResource = 4,
    /// The run took longer than its timeout.
    Timeout = 5,
    /// An output holds NaN, and that is checked.
    Nan = 6,
    /// schwann has a bug.
    Bug = 7,
}

pub struct Failure(pub SchwannStatus, pub String);

pub type Outcome<T = ()> = Result<T, Failure>;

pub fn bad_argument(message: String) -> Failure {
    Failure(SchwannStatus::BadArgument, message)
}

impl From<schwann::Error> for Failure {
    fn from(error: schwann::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Option => SchwannStatus::BadArgument,
            ErrorKind::Model | ErrorKind::Overwritten => SchwannStatus::BadModel,
            ErrorKind::System => SchwannStatus::NoResource,
            ErrorKind::Timeout => SchwannStatus::Timeout,
            ErrorKind::NotANumber => SchwannStatus::Nan,
            ErrorKind::Bug => SchwannStatus::Bug,
            _ => SchwannStatus::BadInput,
        };
        Self(status, error.to_string())
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function. A failure or a panic becomes a status, and the message
/// of `schwann_last_error`.
pub fn guarded(body: impl FnOnce() -> Outcome) -> SchwannStatus {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return SchwannStatus::Ok,
        Ok(Err(failure)) => failure,
        Err(panic) => schwann::Error::from_panic(&*panic).into(),
    };
    // The variable is gone while the thread ends.
    _ = MESSAGE.try_with(|own| own.replace(c_string(&message)));
    status
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// The message of this thread's last failure, which names the cause and the remedy. It is valid
/// until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn schwann_last_error() -> *const c_char {
    MESSAGE
        .try_with(|message| message.borrow().as_ptr())
        .unwrap_or(c"".as_ptr())
}
