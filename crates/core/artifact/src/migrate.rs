//! Brings the graph text of older formats up to date, so that the IR's parser knows only the
//! current names.

use std::borrow::Cow;

/// The operators that format 2 renamed, as (format 1, format 2).
const RENAMED_OPERATORS: [(&str, &str); 17] = [
    ("announce", "collective_broadcast"),
    ("append", "sequence_append"),
    ("attention_gradient", "attention_backward"),
    ("collect", "sequence_construct"),
    ("cumulate", "scan"),
    ("cut", "split_to_sequence"),
    ("diverge", "copy_to_parallel_region"),
    ("erase", "sequence_erase"),
    ("gelu_slope", "gelu_derivative"),
    ("insert", "sequence_insert"),
    ("item", "sequence_at"),
    ("join", "concat_from_sequence"),
    ("length", "sequence_length"),
    ("measure", "bind_dims"),
    ("norm_gradient", "norm_backward"),
    ("suppress", "non_max_suppression"),
    ("tick", "rng_counter"),
];

/// The graph `text` of an artifact in format `version`, as the current format would store it.
pub(crate) fn graph_text(text: &str, version: u32) -> Cow<'_, str> {
    if version == 1 {
        Cow::Owned(from_format_1(text))
    } else {
        Cow::Borrowed(text)
    }
}

/// Renames operators, and the attribute `running` of `cumulate`.
///
/// Inputs, weights, symbols and source nodes may have any name, so a word is renamed only where the
/// grammar allows no name: an operator is followed by `(`, and an attribute by `=`.
fn from_format_1(text: &str) -> String {
    let mut migrated = String::with_capacity(text.len());
    // `cumulate` holds no region, so the next `)` ends its arguments.
    let mut in_cumulate = false;
    let mut rest = text;
    while !rest.is_empty() {
        let (mut token, after) = rest.split_at(token_len(rest));
        rest = after;
        if token == ")" {
            in_cumulate = false;
        } else if rest.starts_with('(')
            && let Some(&(_, renamed)) = RENAMED_OPERATORS.iter().find(|&&(old, _)| old == token)
        {
            in_cumulate = token == "cumulate";
            token = renamed;
        } else if in_cumulate && token == "running" && rest.starts_with('=') {
            token = "reduction";
        }
        migrated.push_str(token);
    }
    migrated
}

/// The length in bytes of the quoted name, the word or the single character that starts `text`.
fn token_len(text: &str) -> usize {
    let is_word_char = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.');
    let mut chars = text.char_indices();
    match chars.next() {
        Some((_, '"')) => {
            while let Some((at, c)) = chars.next() {
                match c {
                    '"' => return at + 1,
                    '\\' => _ = chars.next(),
                    _ => {}
                }
            }
            text.len()
        }
        Some((_, first)) if !is_word_char(first) => first.len_utf8(),
        _ => text.find(|c| !is_word_char(c)).unwrap_or(text.len()),
    }
}

#[cfg(test)]
mod tests {
    use schwann_ir::Graph;

    use super::*;

    /// Every renamed operator, and the old names in every other role. `<old|new>` marks what the
    /// migration must change.
    const GRAPH: &str = r#"fn(tick: float32[measure, 4], running: float32[4], item: int64[], "cut(": bool[]) {
  %4 = <cumulate|scan>(running, <running|reduction>=sum, axis=0) @ cumulate
  %5 = param(name=measure, ty=float32[4], frozen=true) @ "tick() \"join(x)\" länge \\"
  %6 = <tick|rng_counter>() @ tick
  %7 = <gelu_slope|gelu_derivative>(tick, tanh=false) @ "%7 = cumulate(x, running=sum)"
  %8 = <norm_gradient|norm_backward>(tick, %5, %7, centered=true, eps=1e-5)
  %9 = <attention_gradient|attention_backward>(%8, tick, tick, tick, of=(scale=0.5, causal=false, masking=false, empty_rows=zeros, sequences=dense))
  %10 = <announce|collective_broadcast>(%4, group=[[0, 1], [0]])
  %11 = <diverge|copy_to_parallel_region>(%10, group=[[0, 1], [0]])
  %12 = <collect|sequence_construct>(tick, ty=sequence float32[length, 4])
  %13 = <append|sequence_append>(%12, %9)
  %14 = <insert|sequence_insert>(%13, tick, item)
  %15 = <erase|sequence_erase>(%14, item)
  %16 = <item|sequence_at>(%15, item, shape=[item, 4])
  %17 = <join|concat_from_sequence>(%15, axis=0, stacks=false, shape=[join, 4])
  %18 = sizes(dtype=int64, shape=[1], values=[min(item, join)])
  %19 = <cut|split_to_sequence>(%17, %18, axis=0, unstacks=false)
  %20 = <length|sequence_length>(%19)
  %21 = <measure|bind_dims>(%18, sizes=[tick])
  %22 = broadcast("cut(", shape=[item])
  %23 = const(value=float32[] [0.5])
  %24 = <suppress|non_max_suppression>(%16, %22, %23, %6)
  %25 = custom(%11, domain=measure, name=tick, keys=[running], values=[int64[] [1]], results=[float32[4]])
  %26 = loop(%20, "cut(", %25, results=[float32[4]], body=fn(tick: int64[], running: float32[4]) {
    %2 = const(value=bool[] [1])
    %3 = if(%2, running, results=[float32[4]], if_true=fn(cumulate: float32[4]) {
      %1 = <cumulate|scan>(cumulate, <running|reduction>=product, axis=0)
      return running = %1
    }, if_false=fn(running: float32[4]) {
      return running = running
    })
    return tick = %2, running = %3
  })
  return measure = %21, suppress = %24, running = %26
}"#;

    /// [`GRAPH`] as `version` stores it.
    fn stored_in(version: usize) -> String {
        let mut text = String::new();
        for part in GRAPH.split(['<', '>']) {
            text.push_str(part.split('|').nth(version - 1).unwrap_or(part));
        }
        text
    }

    #[test]
    fn format_1_has_its_operators_renamed_and_nothing_else() {
        let old = stored_in(1);
        let migrated = graph_text(&old, 1);
        assert_eq!(migrated, stored_in(2));

        let graph = Graph::parse(&migrated).unwrap();
        graph.verify().unwrap();
        let nodes = graph.all_nodes();
        for (_, renamed) in RENAMED_OPERATORS {
            assert!(
                nodes.iter().any(|node| node.op.name() == renamed),
                "{renamed}"
            );
        }
    }

    #[test]
    fn format_2_does_not_accept_the_old_names() {
        let error = Graph::parse(&graph_text(&stored_in(1), 2)).unwrap_err();
        assert_eq!(error.to_string(), "line 2: unknown operator `cumulate`");
    }

    #[test]
    fn truncated_text_is_left_for_the_parser_to_refuse() {
        let old = stored_in(1);
        for (end, _) in old.char_indices() {
            assert!(Graph::parse(&graph_text(&old[..end], 1)).is_err());
        }
    }
}
