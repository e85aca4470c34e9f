//! `schwann.LLM`, and the streams that it gives.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use schwann::hub::Purpose;
use schwann::{Chunk, Completion, Decoding, Finish, Logprob, Prompt};

use crate::error::{failure, without_gil};
use crate::signals::Signals;
use crate::{arguments, arrays, prompts};

/// A language model, from a Hugging Face checkpoint folder, a GGUF file, an artifact of either, or
/// a hub id.
///
/// It takes the options of `compile`. `cache_tokens` is the most tokens in its KV cache, and
/// `prefix_cache` whether a prompt may reuse the cache of an earlier one. `draft` chooses
/// speculative decoding. Several threads may use it at once, and then share batches.
#[pyclass(frozen, weakref, name = "LLM", module = "schwann")]
pub struct Llm(schwann::LLM);

#[pymethods]
impl Llm {
    #[new]
    #[pyo3(
        signature = (model, **options),
        text_signature = "(model, *, device=None, threads=None, cores=None, tp_degree=None, check_nan=None, cache=None, \
                          target=None, auto_cast=None, auto_cast_type=None, weights=None, kv_cache=None, \
                          cache_tokens=None, prefix_cache=None, draft=None)"
    )]
    fn new(model: &Bound<PyAny>, options: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let options = arguments::language_options(options)?;
        let path = arguments::locate(model, Purpose::Generation)?;
        without_gil(model.py(), || schwann::LLM::open(path, &options))?
            .map(Self)
            .map_err(failure)
    }

    /// Answers a text, a list of token ids or a list of messages. `schwann.Decoding` lists the
    /// keywords.
    #[pyo3(signature = (prompt, **settings))]
    fn generate<'py>(
        &self,
        prompt: &Bound<'py, PyAny>,
        settings: Option<&Bound<PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.answer(prompt.py(), prompts::prompt(prompt)?, settings)
    }

    /// Gives the assistant's next turn after `messages`, which are mappings with a `role` and a
    /// `content`.
    #[pyo3(signature = (messages, **settings))]
    fn chat<'py>(
        &self,
        messages: &Bound<'py, PyAny>,
        settings: Option<&Bound<PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.answer(messages.py(), prompts::messages(messages)?.into(), settings)
    }

    /// Answers several prompts together, which is faster. Each gets the answer that it would get
    /// alone.
    #[pyo3(signature = (prompts, **settings))]
    fn generate_batch<'py>(
        &self,
        prompts: &Bound<'py, PyAny>,
        settings: Option<&Bound<PyDict>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let py = prompts.py();
        let (decoding, signals) = interruptible(settings)?;
        let prompts = arguments::items("`prompts`", "a list of prompts", prompts)?;
        let prompts = prompts
            .iter()
            .map(prompts::prompt)
            .collect::<PyResult<Vec<_>>>()?;
        let answers = without_gil(py, || self.0.generate_batch(prompts, &decoding))?;
        answers
            .map_err(|error| signals.explain(error))?
            .iter()
            .map(|answer| completion(py, answer))
            .collect()
    }

    /// Answers piece by piece, as an iterator of `Chunk`. Closing or dropping it stops the work.
    #[pyo3(signature = (prompt, **settings))]
    fn stream(&self, prompt: &Bound<PyAny>, settings: Option<&Bound<PyDict>>) -> PyResult<Stream> {
        let py = prompt.py();
        let prompt = prompts::prompt(prompt)?;
        let (decoding, signals) = interruptible(settings)?;
        let stream = without_gil(py, || self.0.stream(prompt, &decoding))?.map_err(failure)?;
        Ok(Stream {
            chunks: Mutex::new(Some(stream)),
            signals,
        })
    }

    /// The logits after each token, as `float32[len(token_ids), vocabulary]`, by the kernels that
    /// generate.
    ///
    /// An encoder-decoder model needs the ids of a `source`; `token_ids` then feed its decoder,
    /// from its start token on.
    #[pyo3(signature = (token_ids, *, source=None))]
    fn logits<'py>(
        &self,
        token_ids: &Bound<'py, PyAny>,
        source: Option<&Bound<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = token_ids.py();
        let tokens = prompts::tokens("`token_ids`", token_ids)?;
        let source = source
            .map(|source| prompts::tokens("`source`", source))
            .transpose()?;
        let logits =
            without_gil(py, || self.0.logits(&tokens, source.as_deref()))?.map_err(failure)?;
        Ok(arrays::to_array(py, "logits", logits)?.into_any())
    }

    /// What speculative decoding has achieved for all requests so far.
    fn draft_stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = without_gil(py, || self.0.draft_stats())?.map_err(failure)?;
        let fields = (
            stats.steps,
            stats.drafted_tokens,
            stats.accepted_tokens,
            stats.acceptance_rate(),
            stats.tokens_per_step(),
        );
        record(py, "DraftStats", fields.into_pyobject(py)?)
    }

    /// The token ids that the model reads for a text or a list of messages.
    fn tokenize(&self, prompt: &Bound<PyAny>) -> PyResult<Vec<u32>> {
        let py = prompt.py();
        let prompt = prompts::prompt(prompt)?;
        without_gil(py, || self.0.tokenize(prompt))?.map_err(failure)
    }

    /// The text of token ids, without the special ones.
    fn detokenize(&self, token_ids: &Bound<PyAny>) -> PyResult<String> {
        let tokens = prompts::tokens("`token_ids`", token_ids)?;
        without_gil(token_ids.py(), || self.0.detokenize(&tokens))?.map_err(failure)
    }

    /// Writes one artifact, with the tokenizer and the chat template in it.
    fn save(&self, path: &Bound<PyAny>) -> PyResult<()> {
        let file = arguments::path("path", path)?;
        without_gil(path.py(), || self.0.save(file))?.map_err(failure)
    }
}

impl Llm {
    fn answer<'py>(
        &self,
        py: Python<'py>,
        prompt: Prompt,
        settings: Option<&Bound<PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (decoding, signals) = interruptible(settings)?;
        let answer = without_gil(py, || self.0.generate(prompt, &decoding))?;
        completion(py, &answer.map_err(|error| signals.explain(error))?)
    }
}

fn interruptible(settings: Option<&Bound<PyDict>>) -> PyResult<(Decoding, Signals)> {
    let signals = Signals::default();
    let watcher = signals.clone();
    Ok((
        arguments::decoding(settings)?.cancel_when(move || watcher.check_periodically()),
        signals,
    ))
}

/// The chunks of an answer, from `LLM.stream`.
#[pyclass(frozen, module = "schwann")]
pub struct Stream {
    /// `None` once the stream is closed.
    chunks: Mutex<Option<schwann::Stream>>,
    signals: Signals,
}

#[pymethods]
impl Stream {
    fn __iter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let next = self
            .with_chunks(py, |chunks| chunks.as_mut()?.next())?
            .transpose();
        next.map_err(|error| self.signals.explain(error))?
            .map(|next| chunk(py, &next))
            .transpose()
    }

    /// Stops the work. No more chunks come.
    fn close(&self, py: Python) -> PyResult<()> {
        self.with_chunks(py, |chunks| *chunks = None)
    }
}

impl Stream {
    fn with_chunks<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Option<schwann::Stream>) -> T + Send,
    ) -> PyResult<T> {
        without_gil(py, || {
            work(&mut self.chunks.lock().unwrap_or_else(PoisonError::into_inner))
        })
    }
}

fn completion<'py>(py: Python<'py>, answer: &Completion) -> PyResult<Bound<'py, PyAny>> {
    let Completion {
        text,
        token_ids,
        finish,
        prompt_tokens,
        ..
    } = answer;
    let alternatives = answer
        .alternatives
        .iter()
        .map(|other| completion(py, other))
        .collect::<PyResult<Vec<_>>>()?;
    let fields = (
        text,
        token_ids,
        logprobs(py, &answer.logprobs)?,
        finish.name(),
        prompt_tokens,
        alternatives,
    );
    record(py, "Completion", fields.into_pyobject(py)?)
}

fn chunk<'py>(py: Python<'py>, chunk: &Chunk) -> PyResult<Bound<'py, PyAny>> {
    let Chunk {
        text,
        token_ids,
        finish,
        output,
        ..
    } = chunk;
    let fields = (
        text,
        token_ids,
        logprobs(py, &chunk.logprobs)?,
        finish.map(Finish::name),
        output,
    );
    record(py, "Chunk", fields.into_pyobject(py)?)
}

fn logprobs<'py>(py: Python<'py>, tokens: &[Logprob]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    tokens
        .iter()
        .map(|token| {
            record(
                py,
                "Logprob",
                (token.logprob, &token.top).into_pyobject(py)?,
            )
        })
        .collect()
}

fn record<'py>(
    py: Python<'py>,
    class: &str,
    fields: Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    py.import("schwann._generation")?
        .getattr(class)?
        .call1(fields)
}
