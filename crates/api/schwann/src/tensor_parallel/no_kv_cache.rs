//! The place of a follower's KV cache in a build without the feature `llm`, where no model that is
//! opened has any state.

use schwann_ir::Graph;

use super::Paging;

/// The page `from` is copied over the page `to`.
#[derive(Clone)]
pub(crate) struct PageCopy {
    pub from: usize,
    pub to: usize,
}

#[derive(Default)]
pub(super) struct FollowerCache(());

impl FollowerCache {
    pub(super) fn state(
        &mut self,
        graph: &Graph,
        _paging: Paging,
    ) -> Result<Vec<&mut [u8]>, &'static str> {
        if graph.state().is_empty() {
            Ok(Vec::new())
        } else {
            Err("its build of schwann lacks the Cargo feature `llm`")
        }
    }
}
