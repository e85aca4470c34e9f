//! One run of a model: its inputs and outputs, and attention through the paged cache.

use schwann_ir::ops::{Attention, EmptyRows, Scatter, Sequences, Update};
use schwann_ir::{Builder, DType, Dim, Expr, Type};

use super::{Heads, Network};
use schwann_checkpoint::PAGE_SIZE;
use schwann_checkpoint::graph_inputs::INPUT_IDS;

/// Tokens that are new in this run.
#[derive(Clone, Copy)]
pub struct Tokens<'g> {
    pub ids: Expr<'g>,
    pub positions: Expr<'g>,
}

/// The input of an encoder, and where the decoder finds what was made of it.
pub struct Source<'g> {
    pub tokens: Tokens<'g>,
    slots: Expr<'g>,
    offsets: Expr<'g>,
    memory_offsets: Expr<'g>,
    memory_table: Expr<'g>,
}

/// The keys and values of one layer, with those of this run in place.
pub struct Cache<'g>([Expr<'g>; 2]);

/// Queries, keys and values are `[tokens, heads, size]`. A bias is
/// `[heads or 1, tokens or 1, keys]`. Attention gives `[tokens, heads * size]`.
pub struct Step<'g> {
    pub tokens: Tokens<'g>,
    network: &'g Network<'g>,
    heads: Heads,
    layout: Layout<'g>,
    state: Vec<(String, Expr<'g>)>,
}

/// How the tokens of a run make sequences.
enum Layout<'g> {
    Paged(Paging<'g>),
    /// In training: so many whole sequences, of this length.
    Dense([Dim; 2]),
}

struct Paging<'g> {
    slots: Expr<'g>,
    page_table: Expr<'g>,
    query_offsets: Expr<'g>,
    key_offsets: Expr<'g>,
    wanted: Expr<'g>,
    pages: Dim,
}

fn integers<'g, const RANK: usize>(
    builder: &'g Builder,
    name: &str,
    sizes: [&str; RANK],
) -> Expr<'g> {
    builder.input(name, Type::new(DType::I64, sizes.map(Dim::symbol)))
}

fn offsets<'g>(builder: &'g Builder, name: &str) -> Expr<'g> {
    builder.input(name, Type::new(DType::I64, [Dim::symbol("S") + Dim::ONE]))
}

impl<'g> Tokens<'g> {
    fn inputs(builder: &'g Builder, prefix: &str, count: &str) -> Self {
        let input = |name: &str| integers(builder, &format!("{prefix}{name}"), [count]);
        Self {
            ids: input("tokens"),
            positions: input("positions"),
        }
    }
}

impl<'g> Step<'g> {
    pub fn new(network: &'g Network<'g>, heads: Heads) -> Self {
        let builder = &network.builder;
        let pages = Dim::symbol("P");
        if network.purpose.has_variables() {
            let ids = integers(builder, INPUT_IDS, ["batch", "length"]);
            let [ids_in_a_row, positions] =
                [ids, builder.iota(&ids.dim(1)).broadcast(&ids.shape())]
                    .map(|each| each.reshape(&[ids.ty().count()]));
            let tokens = Tokens {
                ids: ids_in_a_row,
                positions,
            };
            let layout = Layout::Dense([ids.dim(0), ids.dim(1)]);
            return Self {
                tokens,
                network,
                heads,
                layout,
                state: Vec::new(),
            };
        }
        let tokens = Tokens::inputs(builder, "", "T");
        let paging = Paging {
            slots: integers(builder, "slots", ["T"]),
            page_table: integers(builder, "page_table", ["S", "W"]),
            query_offsets: offsets(builder, "query_offsets"),
            key_offsets: offsets(builder, "key_offsets"),
            wanted: integers(builder, "wanted", ["R"]),
            pages: pages.clone(),
        };
        builder.input("pages", Type::new(DType::Bool, [Dim::ZERO, pages]));
        Self {
            tokens,
            network,
            heads,
            layout: Layout::Paged(paging),
            state: Vec::new(),
        }
    }

    fn paging(&self) -> &Paging<'g> {
        let Layout::Paged(paging) = &self.layout else {
            unreachable!("an encoder-decoder is not trained")
        };
        paging
    }

    /// Adds the inputs of an encoder.
    pub fn source(&self) -> Source<'g> {
        let builder = &self.network.builder;
        Source {
            tokens: Tokens::inputs(builder, "source_", "E"),
            slots: integers(builder, "source_slots", ["E"]),
            offsets: offsets(builder, "source_offsets"),
            memory_table: integers(builder, "memory_table", ["S", "V"]),
            memory_offsets: offsets(builder, "memory_offsets"),
        }
    }

    /// The positions in a sequence that a bias has to cover.
    pub fn key_positions(&self) -> Expr<'g> {
        self.network.builder.iota(&match &self.layout {
            Layout::Paged(paging) => paging.page_table.dim(1) * PAGE_SIZE.into(),
            Layout::Dense([_, length]) => length.clone(),
        })
    }

    /// After the last attention no row reads another, so only the wanted ones go on.
    pub fn needed_rows<const N: usize>(
        &self,
        is_last_layer: bool,
        values: [Expr<'g>; N],
    ) -> [Expr<'g>; N] {
        match &self.layout {
            Layout::Paged(paging) if is_last_layer => values.map(|x| x.gather(0, paging.wanted)),
            _ => values,
        }
    }

    /// Causal attention in the next layer.
    pub fn attend(
        &mut self,
        [q, k, v]: [Expr<'g>; 3],
        scale: f64,
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        if let Layout::Dense(sequences) = &self.layout {
            return self.attend_densely(sequences, [q, k, v], scale, bias);
        }
        let cache = self.store(self.paging().slots, [k, v]);
        self.attend_to_past(&cache, q, scale, bias)
    }

    /// The next layer's cache, which takes the keys and values of the decoder's `own` tokens and of
    /// the source's.
    pub fn store_with_source(
        &mut self,
        source: &Source<'g>,
        own: [Expr<'g>; 2],
        other: [Expr<'g>; 2],
    ) -> Cache<'g> {
        let builder = &self.network.builder;
        let slots = builder.concat(&[self.paging().slots, source.slots], 0);
        self.store(
            slots,
            [0, 1].map(|part| builder.concat(&[own[part], other[part]], 0)),
        )
    }

    pub fn attend_to_past(
        &self,
        cache: &Cache<'g>,
        q: Expr<'g>,
        scale: f64,
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        let tables = [
            self.paging().query_offsets,
            self.paging().key_offsets,
            self.paging().page_table,
        ];
        self.attention(
            attention(Sequences::Paged, scale, true),
            q,
            cache.0,
            &tables,
            bias,
        )
    }

    pub fn attend_to_source(
        &self,
        cache: &Cache<'g>,
        source: &Source<'g>,
        q: Expr<'g>,
        scale: f64,
    ) -> Expr<'g> {
        let tables = [
            self.paging().query_offsets,
            source.memory_offsets,
            source.memory_table,
        ];
        self.attention(
            attention(Sequences::Paged, scale, false),
            q,
            cache.0,
            &tables,
            None,
        )
    }

    /// Attention of each new source to all of itself, which needs no cache.
    pub fn attend_within(
        &self,
        source: &Source<'g>,
        [q, k, v]: [Expr<'g>; 3],
        scale: f64,
        bias: Expr<'g>,
    ) -> Expr<'g> {
        let by_head = [k, v].map(|x| x.move_axis(0, 1));
        self.attention(
            attention(Sequences::Packed, scale, false),
            q,
            by_head,
            &[source.offsets; 2],
            Some(bias),
        )
    }

    pub fn finish(self, logits: Expr<'g>) {
        self.network.builder.output("logits", logits);
        for (name, cache) in self.state {
            self.network.builder.output(name, cache);
        }
    }

    fn store(&mut self, slots: Expr<'g>, [keys, values]: [Expr<'g>; 2]) -> Cache<'g> {
        let builder = &self.network.builder;
        let layer = self.state.len() / 2;
        let [heads, page, size] = [self.heads.keys, PAGE_SIZE, self.heads.size].map(Dim::from);
        let paged = [
            heads.clone(),
            self.paging().pages.clone(),
            page,
            size.clone(),
        ];
        let ty = Type::new(
            self.network.cache,
            [heads, Dim::product(&paged[1..3]), size],
        );
        Cache([("keys", keys), ("values", values)].map(|(kind, new)| {
            let name = format!("cache.{layer}.{kind}");
            builder.set_origin(name.as_str());
            let old = builder.input(name.as_str(), ty.clone());
            let new = new.cast(ty.dtype).move_axis(1, 0);
            let cache = builder.apply(
                Scatter {
                    axis: 1,
                    update: Update::Replace,
                },
                &[old, slots, new],
            );
            self.state.push((name, cache));
            cache.reshape(&paged)
        }))
    }

    fn attend_densely(
        &self,
        sequences: &[Dim; 2],
        rows: [Expr<'g>; 3],
        scale: f64,
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        self.network.builder.set_origin("attention");
        let [batch, length] = sequences.clone();
        let [keys, size] = [self.heads.keys, self.heads.size].map(Dim::from);
        let grouped = |last: &Dim| {
            [
                batch.clone(),
                keys.clone(),
                (self.heads.queries / self.heads.keys).into(),
                length.clone(),
                last.clone(),
            ]
        };
        let by_head = |x: Expr<'g>| {
            let split = [
                batch.clone(),
                length.clone(),
                keys.clone(),
                x.dim(1).floor_div(&keys),
                size.clone(),
            ];
            x.reshape(&split).move_axis(1, 3).broadcast(&grouped(&size))
        };
        let bias = bias.map(|bias| {
            let heads = if bias.dim(0).is(1) {
                &[Dim::ONE; 2]
            } else {
                &grouped(&size)[1..3]
            };
            let tokens = if bias.dim(1).is(1) {
                &[Dim::ONE; 2]
            } else {
                sequences
            };
            bias.reshape(&[heads, tokens, &[bias.dim(2)]].concat())
                .move_axis(2, 0)
                .broadcast(&grouped(&length))
        });
        let operands: Vec<Expr> = rows.into_iter().map(by_head).chain(bias).collect();
        let mixed = self
            .network
            .attend(attention(Sequences::Dense, scale, true), &operands);
        mixed
            .move_axis(3, 1)
            .reshape(&[rows[0].dim(0), self.heads.width().into()])
    }

    /// The heads of `keys_and_values` are on their first axis.
    fn attention(
        &self,
        op: Attention,
        q: Expr<'g>,
        keys_and_values: [Expr<'g>; 2],
        tables: &[Expr<'g>],
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        let builder = q.builder();
        let tokens = q.dim(0);
        builder.set_origin("attention");
        let groups = [self.heads.keys, self.heads.queries / self.heads.keys].map(Dim::from);
        let grouped = |rest: &[Dim]| [&groups[..], rest].concat();
        let q = q
            .reshape(&[vec![tokens.clone()], grouped(&[self.heads.size.into()])].concat())
            .move_axis(0, 2);
        let [k, v] = keys_and_values.map(|x| x.unsqueeze(1).broadcast(&grouped(&x.shape()[1..])));
        let bias = bias.map(|bias| {
            let bias = if bias.dim(0).is(1) {
                bias
            } else {
                bias.reshape(&grouped(&bias.shape()[1..]))
            };
            bias.broadcast(&grouped(&[tokens.clone(), bias.dim(bias.last_axis())]))
        });
        let mixed = builder.apply(op, &[&[q, k, v], tables, bias.as_slice()].concat());
        mixed
            .move_axis(2, 0)
            .reshape(&[tokens, self.heads.width().into()])
    }
}

fn attention(sequences: Sequences, scale: f64, causal: bool) -> Attention {
    Attention {
        scale,
        causal,
        masking: false,
        empty_rows: EmptyRows::Nan,
        sequences,
    }
}
