//! Options as text, so that new ones need no new functions.

use std::ffi::c_char;

use schwann::{Decoding, OptionSpec, OptionType, OptionValue, Options};

use crate::pointers::{items, path, text};
use crate::status::{Outcome, bad_argument};

/// An option of a model or a sampling option. The top of this file lists both kinds.
#[repr(C)]
pub struct SchwannOption {
    /// The option's name, such as "threads".
    pub name: *const c_char,
    /// The value as text, such as "2" or "true".
    pub value: *const c_char,
}

/// Reads the options of a language model, which takes them all.
pub unsafe fn read_for_llm(first: *const SchwannOption, count: usize) -> Outcome<Options> {
    let mut options = Options::new();
    // SAFETY: the caller vouches for that many.
    for (name, value) in unsafe { read(first, count, Options::specs().collect()) }? {
        options = options.set(name, value)?;
    }
    Ok(options)
}

/// Reads the options of a model that runs on tensors, and so has no KV cache.
pub unsafe fn read_for_model(first: *const SchwannOption, count: usize) -> Outcome<Options> {
    let specs = Options::specs().filter(|spec| !spec.group.is_for_llm());
    let mut options = Options::new();
    // SAFETY: the caller vouches for that many.
    for (name, value) in unsafe { read(first, count, specs.collect()) }? {
        options = options.set(name, value)?;
    }
    Ok(options)
}

/// Reads sampling options.
pub unsafe fn read_decoding(first: *const SchwannOption, count: usize) -> Outcome<Decoding> {
    let mut decoding = Decoding::new();
    // SAFETY: the caller vouches for that many.
    for (name, value) in unsafe { read(first, count, Decoding::specs().collect()) }? {
        decoding = decoding.set(name, value)?;
    }
    Ok(decoding)
}

/// The name and the value of each option, which must be one of `specs`.
unsafe fn read(
    first: *const SchwannOption,
    count: usize,
    specs: Vec<&'static OptionSpec>,
) -> Outcome<Vec<(&'static str, OptionValue)>> {
    let mut given = Vec::new();
    // SAFETY: the caller vouches for that many.
    for option in unsafe { items(first, count, "`options`") }? {
        // SAFETY: the caller vouches for a C string.
        let name = unsafe { text(option.name, "the name of an option") }?;
        let Some(spec) = specs.iter().find(|spec| spec.name == name) else {
            let message = format!("this function has no option `{name}`; schwann.h lists them");
            return Err(bad_argument(message));
        };
        let subject = format!("the value of `{name}`");
        // SAFETY: the caller vouches for a C string.
        let value = unsafe {
            match spec.value_type {
                // A path need not be UTF-8.
                OptionType::Path | OptionType::Samples => {
                    OptionValue::Path(path(option.value, &subject)?.into())
                }
                _ => text(option.value, &subject)?.into(),
            }
        };
        given.push((spec.name, value));
    }
    Ok(given)
}
