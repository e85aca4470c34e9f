//! The inputs and outputs of a language model's graph, and its attention: through the paged KV
//! cache for inference, and dense for training.

use schwann_checkpoint::PAGE_SIZE;
use schwann_checkpoint::graph_inputs::{
    DECODER, ENCODER, INPUT_IDS, LOGIT_ROWS, PAGE_COUNT, SequenceInputs,
};
use schwann_ir::ops::{Attention, EmptyRows, Scatter, Sequences, Update};
use schwann_ir::{Builder, DType, Dim, Expr, Type};

use super::{Heads, Network};

/// The tokens that are new in a step, packed along one axis.
#[derive(Clone, Copy)]
pub struct NewTokens<'g> {
    pub ids: Expr<'g>,
    pub positions: Expr<'g>,
}

/// The inputs of an encoder-decoder's encoder, and where cross-attention finds its results.
pub struct EncoderInputs<'g> {
    pub tokens: NewTokens<'g>,
    slots: Expr<'g>,
    query_offsets: Expr<'g>,
    key_offsets: Expr<'g>,
    page_table: Expr<'g>,
}

/// The keys and the values of one layer.
#[derive(Clone, Copy)]
pub struct KeyValue<'g> {
    pub keys: Expr<'g>,
    pub values: Expr<'g>,
}

/// One step of a language model while its graph is being built.
///
/// Queries, keys and values are `[tokens, heads, head dim]`. A bias is
/// `[heads or 1, tokens or 1, keys]`. Attention gives `[tokens, heads * head dim]`.
pub struct DecoderStep<'g> {
    pub tokens: NewTokens<'g>,
    network: &'g Network<'g>,
    heads: Heads,
    layout: Layout<'g>,
    /// The name and the updated value of each tensor of the KV cache so far.
    cache_outputs: Vec<(String, Expr<'g>)>,
}

/// How the tokens of a step make up sequences.
enum Layout<'g> {
    Paged(PagedInputs<'g>),
    /// In training: whole sequences of one length.
    Dense {
        batch: Dim,
        length: Dim,
    },
}

struct PagedInputs<'g> {
    slots: Expr<'g>,
    page_table: Expr<'g>,
    query_offsets: Expr<'g>,
    key_offsets: Expr<'g>,
    logit_rows: Expr<'g>,
    page_count: Dim,
}

fn integer_input<'g>(builder: &'g Builder, name: &str, symbols: &[&str]) -> Expr<'g> {
    builder.input(
        name,
        Type::new(
            DType::I64,
            symbols.iter().map(|&symbol| Dim::symbol(symbol)),
        ),
    )
}

fn offsets_input<'g>(builder: &'g Builder, name: &str) -> Expr<'g> {
    builder.input(name, Type::new(DType::I64, [Dim::symbol("S") + Dim::ONE]))
}

impl<'g> NewTokens<'g> {
    /// Declares the inputs for as many tokens as the symbol `count` says.
    fn declare(builder: &'g Builder, names: &SequenceInputs, count: &str) -> Self {
        Self {
            ids: integer_input(builder, names.tokens, &[count]),
            positions: integer_input(builder, names.positions, &[count]),
        }
    }
}

impl<'g> DecoderStep<'g> {
    /// Declares the inputs of the graph.
    pub fn new(network: &'g Network<'g>, heads: Heads) -> Self {
        let builder = &network.builder;
        let tokens;
        let layout;
        if network.purpose.has_variables() {
            let ids = integer_input(builder, INPUT_IDS, &["batch", "length"]);
            let positions = builder.iota(&ids.dim(1)).broadcast(&ids.shape());
            let packed = [ids.ty().count()];
            tokens = NewTokens {
                ids: ids.reshape(&packed),
                positions: positions.reshape(&packed),
            };
            layout = Layout::Dense {
                batch: ids.dim(0),
                length: ids.dim(1),
            };
        } else {
            let page_count = Dim::symbol("P");
            tokens = NewTokens::declare(builder, &DECODER, "T");
            layout = Layout::Paged(PagedInputs {
                slots: integer_input(builder, DECODER.slots, &["T"]),
                page_table: integer_input(builder, DECODER.page_table, &["S", "W"]),
                query_offsets: offsets_input(builder, DECODER.query_offsets),
                key_offsets: offsets_input(builder, DECODER.key_offsets),
                logit_rows: integer_input(builder, LOGIT_ROWS, &["R"]),
                page_count: page_count.clone(),
            });
            builder.input(PAGE_COUNT, Type::new(DType::Bool, [Dim::ZERO, page_count]));
        }
        Self {
            tokens,
            network,
            heads,
            layout,
            cache_outputs: Vec::new(),
        }
    }

    fn paged(&self) -> &PagedInputs<'g> {
        let Layout::Paged(paged) = &self.layout else {
            unreachable!("an encoder-decoder is not trained")
        };
        paged
    }

    /// Declares the inputs of an encoder.
    pub fn declare_encoder(&self) -> EncoderInputs<'g> {
        let builder = &self.network.builder;
        EncoderInputs {
            tokens: NewTokens::declare(builder, &ENCODER, "E"),
            slots: integer_input(builder, ENCODER.slots, &["E"]),
            query_offsets: offsets_input(builder, ENCODER.query_offsets),
            page_table: integer_input(builder, ENCODER.page_table, &["S", "V"]),
            key_offsets: offsets_input(builder, ENCODER.key_offsets),
        }
    }

    /// The key positions that a bias has to cover.
    pub fn key_positions(&self) -> Expr<'g> {
        let count = match &self.layout {
            Layout::Paged(paged) => paged.page_table.dim(1) * PAGE_SIZE.into(),
            Layout::Dense { length, .. } => length.clone(),
        };
        self.network.builder.iota(&count)
    }

    /// After the last layer's attention no token depends on another, so this keeps only the rows of
    /// `values` that give logits. In other layers it does nothing.
    pub fn select_logit_rows<const N: usize>(
        &self,
        is_last_layer: bool,
        values: [Expr<'g>; N],
    ) -> [Expr<'g>; N] {
        match &self.layout {
            Layout::Paged(paged) if is_last_layer => values.map(|x| x.gather(0, paged.logit_rows)),
            _ => values,
        }
    }

    /// Causal self-attention of the next layer, which also stores its keys and values.
    pub fn attend(
        &mut self,
        [q, k, v]: [Expr<'g>; 3],
        scale: f64,
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        if let Layout::Dense { batch, length } = &self.layout {
            return self.attend_dense(batch, length, [q, k, v], scale, bias);
        }
        let cache = self.store(self.paged().slots, KeyValue { keys: k, values: v });
        self.attend_cached(cache, q, scale, bias)
    }

    /// Stores the keys and values of the next layer's self-attention and cross-attention, which
    /// share one pool of pages. Returns the updated cache of that layer.
    pub fn store_with_cross(
        &mut self,
        encoder: &EncoderInputs<'g>,
        decoder: KeyValue<'g>,
        cross: KeyValue<'g>,
    ) -> KeyValue<'g> {
        let builder = &self.network.builder;
        let slots = builder.concat(&[self.paged().slots, encoder.slots], 0);
        let keys = builder.concat(&[decoder.keys, cross.keys], 0);
        let values = builder.concat(&[decoder.values, cross.values], 0);
        self.store(slots, KeyValue { keys, values })
    }

    /// Causal self-attention over a layer's `cache`, which holds the new tokens already.
    pub fn attend_cached(
        &self,
        cache: KeyValue<'g>,
        q: Expr<'g>,
        scale: f64,
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        let paged = self.paged();
        let tables = [paged.query_offsets, paged.key_offsets, paged.page_table];
        let op = attention_op(Sequences::Paged, scale, true);
        self.attend_packed(op, q, cache, &tables, bias)
    }

    /// Cross-attention over the encoder's pages in a layer's `cache`.
    pub fn attend_cross(
        &self,
        cache: KeyValue<'g>,
        encoder: &EncoderInputs<'g>,
        q: Expr<'g>,
        scale: f64,
    ) -> Expr<'g> {
        let tables = [
            self.paged().query_offsets,
            encoder.key_offsets,
            encoder.page_table,
        ];
        let op = attention_op(Sequences::Paged, scale, false);
        self.attend_packed(op, q, cache, &tables, None)
    }

    /// The encoder's bidirectional self-attention. Each input is whole, so it needs no cache.
    pub fn attend_in_encoder(
        &self,
        encoder: &EncoderInputs<'g>,
        [q, k, v]: [Expr<'g>; 3],
        scale: f64,
        bias: Expr<'g>,
    ) -> Expr<'g> {
        let by_head = KeyValue {
            keys: k.move_axis(0, 1),
            values: v.move_axis(0, 1),
        };
        let op = attention_op(Sequences::Packed, scale, false);
        self.attend_packed(op, q, by_head, &[encoder.query_offsets; 2], Some(bias))
    }

    /// Declares the outputs of the graph: `logits`, and then the updated KV cache.
    pub fn finish(self, logits: Expr<'g>) {
        self.network.builder.output("logits", logits);
        for (name, cache) in self.cache_outputs {
            self.network.builder.output(name, cache);
        }
    }

    /// Declares the next layer's cache and writes `new` to its `slots`. The updated keys and values
    /// are `[KV heads, pages, PAGE_SIZE, head dim]`.
    fn store(&mut self, slots: Expr<'g>, new: KeyValue<'g>) -> KeyValue<'g> {
        let layer = self.cache_outputs.len() / 2;
        KeyValue {
            keys: self.store_tensor(format!("cache.{layer}.keys"), slots, new.keys),
            values: self.store_tensor(format!("cache.{layer}.values"), slots, new.values),
        }
    }

    fn store_tensor(&mut self, name: String, slots: Expr<'g>, new: Expr<'g>) -> Expr<'g> {
        let builder = &self.network.builder;
        let dtype = self.network.cache_dtype;
        let kv_heads = Dim::from(self.heads.kv_heads);
        let head_dim = Dim::from(self.heads.head_dim);
        let page_count = self.paged().page_count.clone();
        let slot_count = &page_count * &Dim::from(PAGE_SIZE);

        builder.set_origin(name.as_str());
        let ty = Type::new(dtype, [kv_heads.clone(), slot_count, head_dim.clone()]);
        let old = builder.input(name.as_str(), ty);
        let scatter = Scatter {
            axis: 1,
            update: Update::Replace,
        };
        let updated = builder.apply(scatter, &[old, slots, new.cast(dtype).move_axis(1, 0)]);
        self.cache_outputs.push((name, updated));
        updated.reshape(&[kv_heads, page_count, PAGE_SIZE.into(), head_dim])
    }

    /// The two axes that the query heads have in GQA: the KV heads, and the query heads for each.
    fn head_axes(&self) -> [Dim; 2] {
        let Heads {
            query_heads,
            kv_heads,
            ..
        } = self.heads;
        [kv_heads.into(), (query_heads / kv_heads).into()]
    }

    /// Causal self-attention over `batch` whole sequences of `length` tokens.
    fn attend_dense(
        &self,
        batch: &Dim,
        length: &Dim,
        qkv: [Expr<'g>; 3],
        scale: f64,
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        self.network.builder.set_origin("attention");
        let [kv_heads, group] = self.head_axes();
        let head_dim = Dim::from(self.heads.head_dim);
        let grouped = |last: &Dim| [batch, &kv_heads, &group, length, last].map(Dim::clone);

        let bias = bias.map(|bias| {
            let heads = if bias.dim(0).is(1) {
                [Dim::ONE; 2]
            } else {
                self.head_axes()
            };
            let tokens = if bias.dim(1).is(1) {
                [Dim::ONE; 2]
            } else {
                [batch.clone(), length.clone()]
            };
            bias.reshape(&[&heads[..], &tokens, &[bias.dim(2)]].concat())
                .move_axis(2, 0)
                .broadcast(&grouped(length))
        });
        let mut operands = Vec::new();
        for x in qkv {
            let per_kv_head = x.dim(1).floor_div(&kv_heads);
            let split = [batch, length, &kv_heads, &per_kv_head, &head_dim].map(Dim::clone);
            operands.push(
                x.reshape(&split)
                    .move_axis(1, 3)
                    .broadcast(&grouped(&head_dim)),
            );
        }
        operands.extend(bias);
        let op = attention_op(Sequences::Dense, scale, true);
        self.network
            .attend(op, &operands)
            .move_axis(3, 1)
            .reshape(&[qkv[0].dim(0), self.heads.query_size().into()])
    }

    /// Attention for packed queries. The keys and values of `kv` have their heads on the first
    /// axis, and `tables` are the offsets and any page table that `op` takes.
    fn attend_packed(
        &self,
        op: Attention,
        q: Expr<'g>,
        kv: KeyValue<'g>,
        tables: &[Expr<'g>],
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        let builder = q.builder();
        builder.set_origin("attention");
        let tokens = q.dim(0);
        let head_axes = self.head_axes();
        let grouped = |rest: &[Dim]| [&head_axes[..], rest].concat();

        let [kv_heads, group] = head_axes.clone();
        let q = q.reshape(&[tokens.clone(), kv_heads, group, self.heads.head_dim.into()]);
        let mut operands = vec![q.move_axis(0, 2)];
        for x in [kv.keys, kv.values] {
            operands.push(x.unsqueeze(1).broadcast(&grouped(&x.shape()[1..])));
        }
        operands.extend(tables);
        if let Some(mut bias) = bias {
            if !bias.dim(0).is(1) {
                bias = bias.reshape(&grouped(&bias.shape()[1..]));
            }
            let keys = bias.dim(bias.last_axis());
            operands.push(bias.broadcast(&grouped(&[tokens.clone(), keys])));
        }
        builder
            .apply(op, &operands)
            .move_axis(2, 0)
            .reshape(&[tokens, self.heads.query_size().into()])
    }
}

fn attention_op(sequences: Sequences, scale: f64, causal: bool) -> Attention {
    Attention {
        scale,
        causal,
        masking: false,
        empty_rows: EmptyRows::Nan,
        sequences,
    }
}
