//! Keeps a machine's folders and a user's secrets out of results, which get published.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex, RegexBuilder};

const HIDDEN: &str = "***";
/// A shorter secret is hidden only where it was found: elsewhere the same letters would mean something else.
const SHORTEST_SECRET: usize = 6;
/// Stands between the words of a command, none of which can hold it.
const BETWEEN: &str = "\0";

fn pattern(text: &str) -> Regex {
    RegexBuilder::new(text).ignore_whitespace(true).build().expect("a valid pattern")
}

/// What comes before a path, and the path. An address on a network is matched so that it can be passed over.
static PATH: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?<before> file:// | (?:^|\s)-[A-Za-z] | ^ | [\s"'`(\[,:;<>|=@])
           (?<path> (?: ~?/[^/\s] | (?:\.\./)+(?:home|Users)/ ) [^\s"'`()\[\],:;<>|=]* )
           | [A-Za-z]+://[^/\s]\S*"#,
    )
});
static HOME: LazyLock<Regex> = LazyLock::new(|| pattern(r"^ (?:\.\./)* /? (?: (?:home|Users)/[^/]+ | root | ~ ) /* $"));

/// Each has one group, which is the secret.
static SECRETS: LazyLock<[Regex; 6]> = LazyLock::new(|| {
    let name = r"(?i: token | key | secret | passw(?:or)?d | credentials? | cookie | authorization
                      | (?:\b|_)(?:pass|auth) )";
    let value = r#"(?i: (?:bearer|basic|token) [\s\x00]+ )? ["']? ([^\s\x00"'&]+)"#;
    [
        format!(r#"{name} ["']? \s* [=:] [\s\x00]* {value}"#),
        format!(r"(?:^|[\s\x00]) -[\w-]* {name} [\s\x00]+ {value}"),
        r"://([^/\s\x00]+)@".into(),
        r"(?:^|[\s\x00]) (?:-u|--user) [=\s\x00] [^:\s\x00]+ : ([^\s\x00]+)".into(),
        r"\b ( (?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[abp]-|AKIA) [\w-]{8,} )".into(),
        // Nobody types a word like this but as a key.
        r"(?:^|[=\s\x00]) ( [A-Za-z0-9]{24,} )".into(),
    ]
    .map(|text| pattern(&text))
});

/// `text` with each absolute path cut down to its file name, and a home folder to `~`.
pub fn portable(text: &str) -> String {
    fn cut(path: &str) -> &str {
        let name = path.trim_end_matches('/').rsplit_once('/').filter(|(folder, _)| !folder.is_empty());
        if HOME.is_match(path) { "~" } else { name.map_or(path, |(_, name)| name) }
    }
    if !text.contains('/') {
        return text.into();
    }
    let text = with_tilde(text);
    // The spaces in a path that stands alone are its own.
    if text.starts_with(['/', '~']) && !text.contains([':', '=', '\n']) && !text.contains(" /") && !text.contains(" -")
    {
        return cut(&text).into();
    }
    let replacement = |found: &Captures| match found.name("path") {
        Some(path) => format!("{}{}", &found["before"], cut(path.as_str())),
        None => found[0].to_owned(),
    };
    PATH.replace_all(&text, replacement).into()
}

/// This user's home may lie anywhere, and have spaces in its name.
fn with_tilde(text: &str) -> Cow<'_, str> {
    static OWN_HOME: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let home = std::env::home_dir()?.components().as_path().to_str()?.to_owned();
        Regex::new(&format!(r"{}\b", regex::escape(&home))).ok().filter(|_| home.matches('/').count() > 1)
    });
    OWN_HOME.as_ref().map_or(text.into(), |home| home.replace_all(text, "~"))
}

/// Where `text` holds secrets, in order and with no overlaps.
fn secrets_in(text: &str) -> Vec<Range<usize>> {
    let found = SECRETS.iter().flat_map(|pattern| pattern.captures_iter(text));
    let mut places = Vec::from_iter(found.filter_map(|found| Some(found.get(1)?.range())));
    places.sort_by_key(|place| place.start);
    places.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    places
}

/// A command line, or a part of one, without what looks like a token or a password.
pub fn without_secrets(text: &str) -> String {
    let mut text = text.to_owned();
    secrets_in(&text).into_iter().rev().for_each(|place| text.replace_range(place, HIDDEN));
    text
}

pub fn words_without_secrets(words: &[String]) -> Vec<String> {
    without_secrets(&words.join(BETWEEN)).split(BETWEEN).map(String::from).collect()
}

/// What a process is given and may repeat: the secrets in its command and in the environment.
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(words: &[String]) -> Secrets {
        let variables = std::env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
        let mut secrets = Vec::new();
        for text in variables.chain([words.join(BETWEEN)]) {
            for secret in secrets_in(&text).into_iter().map(|place| &text[place]) {
                // The password of `user:password` may be repeated alone.
                secrets.extend([secret].into_iter().chain(secret.rsplit(':').next()).map(String::from));
            }
        }
        secrets.retain(|secret| secret.len() >= SHORTEST_SECRET && secret.contains(char::is_alphabetic));
        Secrets(secrets)
    }

    pub fn hide(&self, text: String) -> String {
        self.0.iter().fold(text, |text, secret| text.replace(secret, HIDDEN))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_folder_is_left_wherever_a_path_stands() {
        for (text, expected) in [
            ("/home/a b/m.gguf", "m.gguf"),
            ("cannot read /home/a/m.gguf: gone", "cannot read m.gguf: gone"),
            ("--x=/a/b,/c/d [/e/f]", "--x=b,d [f]"),
            ("-I/home/ann/include", "-Iinclude"),
            ("PATH=/home/ann/bin:/Users/bo/sbin", "PATH=bin:sbin"),
            ("/home/ann/bin:/home/ann/lib", "bin:lib"),
            ("/home/ann/peer /home/ann/data", "peer data"),
            ("HOME=/home/ann x >/home/ann/log", "HOME=~ x >log"),
            ("/Users/ann/", "~"),
            ("file:///home/ann/m.gguf @/home/ann/args", "file://m.gguf @args"),
            ("../../home/ann/peer ~/work/peer", "peer peer"),
        ] {
            assert_eq!(portable(text), expected);
        }
        for kept in
            ["GB/s", "A/A", "../old/particle", "hf:owner/repo:Q4_K_M", "https://example.org/a/b", "1 / 2", "/new"]
        {
            assert_eq!(portable(kept), kept);
        }
    }

    #[test]
    fn secrets_are_hidden_and_the_rest_of_a_command_is_kept() {
        let hidden = |line: &str| words_without_secrets(&Vec::from_iter(line.split('|').map(String::from))).join("|");
        for (line, expected) in [
            ("env|HF_TOKEN=abc|peer", "env|HF_TOKEN=***|peer"),
            ("peer|--api-key|abc|--password=x|-t|2", "peer|--api-key|***|--password=***|-t|2"),
            ("curl|-H|Authorization: Bearer abc|-u|ann:pw", "curl|-H|Authorization: Bearer ***|-u|ann:***"),
            (
                "sh|-c|DB_PASS='abc' peer https://ann:p@ss@host/?key=k&n=1",
                "sh|-c|DB_PASS='***' peer https://***@host/?key=***&n=1",
            ),
            ("peer|hf_abcdefgh1|0123456789abcdef0123456789", "peer|***|***"),
        ] {
            assert_eq!(hidden(line), expected);
        }
        let kept = "env|OMP_NUM_THREADS=2|peer|--tokens|{tokens}|--prompt-tokens=64|--bypass=1|{args}";
        assert_eq!(hidden(kept), kept);
        let secrets = Secrets::of(&["peer".into(), "--token".into(), "swordfish".into(), "--key=1".into()]);
        assert_eq!(secrets.hide("1 bad token swordfish".into()), "1 bad token ***");
    }
}
