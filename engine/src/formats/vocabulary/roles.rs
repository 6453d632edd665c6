//! Which tokens frame a conversation and which end a reply, where files say too little.

use super::table::{Kind, Vocabulary};

/// They end a reply however the file labels them.
const ENDS: [&str; 18] = [
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<end_of_turn>",
    "<|end_of_turn|>",
    "<|im_end|>",
    "<|role_end|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|eom_id|>",
    END_OF_MESSAGE,
    RETURN,
    "<|call|>",
    "<|calls|>",
    FLUSH,
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
];
/// They end a reply if they are control tokens. Some vocabularies have them as ordinary text, like HTML's `</s>`.
const CONTROL_ENDS: [&str; 12] = [
    "</s>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<end_of_utterance>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<reponame>",
    "<|file_sep|>",
];
/// GLM has no token to close a turn: it opens the next one.
const GLM_ENDS: [&str; 2] = ["<|user|>", "<|observation|>"];
/// Phi ends a reply with it. In Harmony, which also has one of the next two, a reply is several messages.
const END_OF_MESSAGE: &str = "<|end|>";
const RETURN: &str = "<|return|>";
const FLUSH: &str = "<|flush|>";

/// Makes control tokens of those that converters label as text so that a reply shows them, and lists every end.
pub fn assign(vocabulary: &mut Vocabulary) {
    let Vocabulary { tokens, kinds, framing, .. } = vocabulary;
    let has = |name: &str| tokens.iter().any(|token| token == name);
    let is_glm = has("[gMASK]");
    let is_harmony = has(RETURN) || has(FLUSH);
    framing.ends.extend(framing.eos);
    for (id, (token, kind)) in (0..).zip(tokens.iter().zip(kinds)) {
        let token = token.as_str();
        let is_added_control = *kind == Kind::Added && (has_bars(token) || framing.ends.contains(&id));
        if is_added_control || ENDS.contains(&token) {
            *kind = Kind::Control;
        }
        if is_harmony && token == END_OF_MESSAGE {
            framing.ends.retain(|&end| end != id);
        } else if *kind == Kind::Control
            && (ENDS.contains(&token) || CONTROL_ENDS.contains(&token) || is_glm && GLM_ENDS.contains(&token))
        {
            framing.ends.push(id);
        }
    }
}

/// As in `<|start|>`, Gemma's `<|channel>` and `<channel|>`, and DeepSeek's `<｜User｜>`.
fn has_bars(token: &str) -> bool {
    let inside = token.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).unwrap_or_default();
    inside.starts_with(['|', '｜']) || inside.ends_with(['|', '｜'])
}
