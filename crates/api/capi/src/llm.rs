//! Generating text with a language model.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use schwann::{Chunk, Finish, LLM, Message, Prompt};

use crate::model::on_own_thread;
use crate::options::{self, SchwannOption};
use crate::pointers::{self, items, reference, result, text};
use crate::status::{Outcome, SchwannStatus, bad_argument, guarded};

/// A language model with its KV cache. Prompts from several threads are batched together.
pub struct SchwannLlm(LLM);

/// One turn of a conversation.
#[repr(C)]
pub struct SchwannMessage {
    /// "system", "user", "assistant", "tool", or a role that the chat template names.
    pub role: *const c_char,
    /// The text of the turn, in UTF-8.
    pub content: *const c_char,
}

/// Whether an output has ended, and why.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum SchwannFinish {
    /// More chunks of this output follow.
    None = 0,
    /// The model chose an end token, the text reached a stop string, or the JSON value is complete.
    Stop = 1,
    /// The output has `max_tokens` tokens, or the context is full.
    Length = 2,
}

/// A token with the natural logarithm of its probability, before any penalty, temperature or
/// filter.
#[repr(C)]
pub struct SchwannCandidate {
    /// The token's id.
    pub token_id: u32,
    /// The token's log-probability.
    pub logprob: f32,
}

/// How likely a generated token was, and which tokens were likeliest in its place.
#[repr(C)]
pub struct SchwannLogprob {
    /// The log-probability of the generated token.
    pub logprob: f32,
    /// The likeliest tokens, the likeliest first.
    pub top: *const SchwannCandidate,
    /// The number of entries in `top`.
    pub top_count: usize,
}

/// The next piece of an output. The chunk and all that it points to last until the callback
/// returns.
#[repr(C)]
pub struct SchwannChunk {
    /// The output that the chunk belongs to, from 0. The option `outputs` asks for several.
    pub output: usize,
    /// Whole UTF-8 characters, followed by a zero byte. The text may lag behind the tokens.
    pub text: *const c_char,
    /// The length of `text` without that zero byte. A model may generate zero bytes too.
    pub text_bytes: usize,
    /// The new tokens.
    pub token_ids: *const u32,
    /// The number of entries in `token_ids`.
    pub token_count: usize,
    /// One entry for each token if the option `logprobs` is set, or else null.
    pub logprobs: *const SchwannLogprob,
    /// Set in the last chunk of an output.
    pub finish: SchwannFinish,
}

/// Receives each chunk, on the thread that generates. It returns 0 to go on, or any other number to
/// stop, which is not a failure.
pub type SchwannOnChunk =
    Option<unsafe extern "C" fn(context: *mut c_void, chunk: *const SchwannChunk) -> c_int>;

/// Opens a language model: a checkpoint folder, a GGUF file, an artifact of either, or a hub id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_llm_load(
    path: *const c_char,
    options: *const SchwannOption,
    option_count: usize,
    llm: *mut *mut SchwannLlm,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        let path = pointers::path(path, "`path`")?.to_path_buf();
        let handle = result(llm, "`llm`")?;
        let options = options::read_for_llm(options, option_count)?;
        let llm = on_own_thread(move || LLM::open(path, &options))?;
        handle.write(Box::into_raw(Box::new(SchwannLlm(llm))));
        Ok(())
    })
}

/// Frees a language model that no call is using, or does nothing with null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_llm_unload(llm: *mut SchwannLlm) {
    // SAFETY: it came from `schwann_llm_load`, and the caller gives it up.
    unsafe { pointers::free(llm) }
}

/// Continues `prompt`, which is UTF-8, under the sampling `options`. It passes each chunk to
/// `on_chunk` along with `context`, and returns when all outputs have ended or `on_chunk` stops it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_generate(
    llm: *const SchwannLlm,
    prompt: *const c_char,
    options: *const SchwannOption,
    option_count: usize,
    on_chunk: SchwannOnChunk,
    context: *mut c_void,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        let prompt = text(prompt, "`prompt`")?.into();
        generate(llm, prompt, options, option_count, on_chunk, context)
    })
}

/// Generates the assistant's next turn after `messages`, which the model's chat template lays out.
/// The other parameters are those of `schwann_generate`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn schwann_chat(
    llm: *const SchwannLlm,
    messages: *const SchwannMessage,
    message_count: usize,
    options: *const SchwannOption,
    option_count: usize,
    on_chunk: SchwannOnChunk,
    context: *mut c_void,
) -> SchwannStatus {
    // SAFETY: the caller vouches for its pointers.
    guarded(|| unsafe {
        let mut conversation = Vec::new();
        for message in items(messages, message_count, "`messages`")? {
            let role = text(message.role, "the role of a message")?;
            let content = text(message.content, "the content of a message")?;
            conversation.push(Message::new(role, content));
        }
        let prompt = conversation.into();
        generate(llm, prompt, options, option_count, on_chunk, context)
    })
}

unsafe fn generate(
    llm: *const SchwannLlm,
    prompt: Prompt,
    options: *const SchwannOption,
    option_count: usize,
    on_chunk: SchwannOnChunk,
    context: *mut c_void,
) -> Outcome {
    // SAFETY: the caller vouches for the model.
    let llm = &unsafe { reference(llm, "`llm`") }?.0;
    // SAFETY: the caller vouches for that many options.
    let decoding = unsafe { options::read_decoding(options, option_count) }?;
    let on_chunk = on_chunk.ok_or_else(|| bad_argument("`on_chunk` is null".into()))?;
    for chunk in llm.stream(prompt, &decoding)? {
        // SAFETY: the caller vouches for the function and its context.
        let answer = lend(chunk?, |chunk| unsafe { on_chunk(context, chunk) });
        if answer != 0 {
            // Dropping the stream stops its work.
            break;
        }
    }
    Ok(())
}

/// Calls `receive` with the C form of `chunk`.
fn lend(mut chunk: Chunk, receive: impl FnOnce(&SchwannChunk) -> c_int) -> c_int {
    let text_bytes = chunk.text.len();
    chunk.text.push('\0');
    let candidate = |&(token_id, logprob): &(u32, f32)| SchwannCandidate { token_id, logprob };
    let candidates: Vec<Vec<_>> = chunk
        .logprobs
        .iter()
        .map(|token| token.top.iter().map(candidate).collect())
        .collect();
    let mut logprobs = Vec::new();
    for (token, top) in chunk.logprobs.iter().zip(&candidates) {
        logprobs.push(SchwannLogprob {
            logprob: token.logprob,
            top: top.as_ptr(),
            top_count: top.len(),
        });
    }
    receive(&SchwannChunk {
        output: chunk.output,
        text: chunk.text.as_ptr().cast(),
        text_bytes,
        token_ids: chunk.token_ids.as_ptr(),
        token_count: chunk.token_ids.len(),
        logprobs: if logprobs.is_empty() {
            ptr::null()
        } else {
            logprobs.as_ptr()
        },
        finish: match chunk.finish {
            None => SchwannFinish::None,
            Some(Finish::Length) => SchwannFinish::Length,
            Some(_) => SchwannFinish::Stop,
        },
    })
}
