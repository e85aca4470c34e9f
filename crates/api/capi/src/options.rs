//! Options as text, so that new ones need no new functions.

use std::ffi::c_char;

use schwann::Options;
use schwann::internal::{parse_cores, parse_dim, parse_seconds};

use crate::pointers::{items, path, text};
use crate::status::{Outcome, bad_argument};

/// An option, as on the command line.
///
///     device                            cpu, gpu or gpu:N
///     threads, replicas, stages         a number
///     tp_degree                         a number
///     cores                             a list, such as 0-3,6
///     timeout                           seconds
///     dynamic_batch, check_nan, cache   true or false
///     operators                         the path of a library; it may be repeated
///     dim                               NAME=SIZE or NAME=LOWEST..HIGHEST; it may be repeated
///     auto_cast, auto_cast_type, weights, target
#[repr(C)]
pub struct SchwannOption {
    /// Its name.
    pub name: *const c_char,
    /// Its value.
    pub value: *const c_char,
}

pub unsafe fn read(options: *const SchwannOption, count: usize) -> Outcome<Options> {
    // SAFETY: the caller vouches for that many, and for their strings.
    unsafe {
        items(options, count, "`options`")?
            .iter()
            .try_fold(Options::new(), |options, option| {
                match text(option.name, "the name of an option")? {
                    "operators" => {
                        Ok(options
                            .operator_library(path(option.value, "the value of `operators`")?))
                    }
                    name => with(
                        options,
                        name,
                        text(option.value, &format!("the value of `{name}`"))?,
                    ),
                }
            })
    }
}

fn with(options: Options, name: &str, value: &str) -> Outcome<Options> {
    let wrong = |remedy: &str| bad_argument(format!("`{name}` cannot be `{value}`; {remedy}"));
    let count = || value.parse().map_err(|_| wrong("give a number"));
    let flag = || value.parse().map_err(|_| wrong("give true or false"));
    Ok(match name {
        "device" => options.device(value),
        "threads" => options.threads(count()?),
        "replicas" => options.replicas(count()?),
        "stages" => options.stages(count()?),
        "tp_degree" => options.tp_degree(count()?),
        "cores" => options.cores(parse_cores(value).map_err(wrong)?.iter().copied()),
        "timeout" => options.timeout(parse_seconds(value).map_err(wrong)?),
        "dynamic_batch" => options.dynamic_batch(flag()?),
        "check_nan" => options.check_nan(flag()?),
        "cache" => options.cache(flag()?),
        "dim" => parse_dim(value)
            .map(|(axis, sizes)| options.dim(axis, sizes))
            .map_err(wrong)?,
        "auto_cast" => options.auto_cast(value),
        "auto_cast_type" => options.auto_cast_type(value),
        "weights" => options.weights(value),
        "target" => options.target(value),
        _ => {
            return Err(bad_argument(format!(
                "there is no option `{name}`; schwann.h lists them"
            )));
        }
    })
}
