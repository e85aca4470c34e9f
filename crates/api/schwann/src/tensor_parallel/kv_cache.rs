//! A follower's part of a language model's KV cache.

use schwann_ir::Graph;
use schwann_llm::KvCache;
pub(super) use schwann_llm::PageCopy;

use super::Paging;
use crate::llm::model::state_sizes;

/// It is allocated by the first run.
#[derive(Default)]
pub(super) struct FollowerCache(Option<KvCache>);

impl FollowerCache {
    /// Carries out the copies of `paging`, and gives the state tensors for a run of `graph`.
    pub(super) fn state(
        &mut self,
        graph: &Graph,
        paging: Paging,
    ) -> Result<Vec<&mut [u8]>, &'static str> {
        if self.0.is_none() {
            self.0 = KvCache::new(&state_sizes(graph).unwrap_or_default(), paging.pages);
        }
        let cache = self
            .0
            .as_mut()
            .ok_or("there is no memory for its cache; lower `cache_tokens`")?;
        for copy in paging.copied {
            cache.copy_page(copy);
        }
        Ok(cache.tensors())
    }
}
