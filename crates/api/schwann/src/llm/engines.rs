//! The engine of a language model, and its replacement in a forked child.

use std::sync::{Arc, OnceLock};

use schwann_llm::{Engine, EngineOptions, Task, ThreadPool};

use super::draft::DraftSource;
use super::{failed, model};
use crate::{Error, Model, Options};

/// If a process is forked while another thread generates, the child finds the engine in the middle
/// of a step. It then gets a new engine, with a new KV cache, over the same weights.
pub(super) struct Engines {
    pub model: Arc<Model>,
    pub draft: DraftSource,
    options: Options,
    first: Link,
}

struct Link {
    engine: Engine,
    replacement: OnceLock<Box<Link>>,
}

impl Engines {
    pub(super) fn new(model: Model, options: &Options) -> Result<Self, Error> {
        if model.state.is_empty() {
            return Err(model::not_language().into());
        }
        let model = Arc::new(model);
        let draft = DraftSource::open(&model, options)?;
        Ok(Self {
            first: Link::new(&model, &draft, options)?,
            model,
            draft,
            options: options.clone(),
        })
    }

    /// An engine for what takes no lock: the tokenizer and the model's config.
    pub(super) fn any(&self) -> &Engine {
        &self.first.engine
    }

    /// The engine that this process can generate with.
    pub(super) fn current(&self) -> Result<&Engine, Error> {
        let mut link = &self.first;
        while link.engine.is_lost_in_fork() {
            link = match link.replacement.get() {
                Some(replacement) => replacement,
                None => {
                    let new = Link::new(&self.model, &self.draft, &self.options)?;
                    link.replacement.get_or_init(|| Box::new(new))
                }
            };
        }
        Ok(&link.engine)
    }
}

impl Link {
    fn new(model: &Arc<Model>, draft: &DraftSource, options: &Options) -> Result<Self, Error> {
        let scheduler = model::scheduler(model, options)?;
        let options = EngineOptions {
            drafter: draft.drafter(model, scheduler.model_config(), options)?,
            thread_pool: Some(thread_pool(model)),
        };
        Ok(Self {
            engine: Engine::with_options(scheduler, options).map_err(failed)?,
            replacement: OnceLock::new(),
        })
    }
}

/// The model's own threads, which are still spinning when sampling begins.
fn thread_pool(model: &Model) -> ThreadPool {
    let placement = model.context.placement.clone();
    let threads = model.context.machine.threads;
    let run = move |tasks: Vec<Task>| {
        let _on_its_cores = placement.enter();
        schwann_runtime::for_each(threads, tasks.into_iter(), |task| task());
    };
    ThreadPool {
        threads,
        run: Box::new(run),
    }
}
