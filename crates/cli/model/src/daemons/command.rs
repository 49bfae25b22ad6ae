//! Finds the program and its arguments in a container's command, through shells and launchers.

use serde_json::Value;

use super::Program;
use crate::json::{items, text};

const SHELLS: [&str; 4] = ["sh", "bash", "ash", "dash"];
/// Words that run the rest of their line.
const LAUNCHERS: [&str; 10] =
    ["exec", "env", "nice", "go-runner", "tini", "dumb-init", "then", "else", "do", "{"];
/// No kernel runs a longer argument. The limit also keeps a variable that is used often from filling memory.
const LONGEST_WORD: usize = 128 << 10;

pub struct Found {
    pub program: Program,
    pub arguments: Vec<String>,
    pub is_in_script: bool,
}

pub fn recognise(container: &Value, is_labelled_ours: bool) -> Option<Found> {
    let image = base_name(text(&container["image"])).split([':', '@']).next().unwrap_or_default();
    let is_ours = is_labelled_ours || image.contains("nodegate");
    let (mut lines, is_in_script) = command_lines(container);
    if items(&container["command"]).is_empty() {
        // The image's entry point runs, and is most likely what the image is named after.
        let known = ["kube-proxy", "kube2iam", "kiam"].into_iter().find(|name| image.starts_with(name));
        let entry = if is_ours { Some("nodegate") } else { known };
        lines.extend(entry.map(|entry| [vec![entry.to_owned()], words(container)].concat()));
    }
    lines.iter().find_map(|line| {
        let head = line.iter().position(|word| !word.contains('='))?;
        let last_start = if LAUNCHERS.contains(&base_name(&line[head])) { line.len() - 1 } else { head };
        (head..=last_start).filter(|start| !line[*start].starts_with('-')).find_map(|start| {
            let subcommand = line.get(start + 1).map_or("", String::as_str);
            let (program, length) = match (base_name(&line[start]), subcommand) {
                ("nodegate", "proxy") => (Program::NodegateProxy, 2),
                ("nodegate", "iam") => (Program::NodegateIam, 2),
                ("kube-proxy", _) if is_ours => (Program::NodegateProxy, 1),
                ("kube2iam", _) if is_ours => (Program::NodegateIam, 1),
                ("kube-proxy", _) => (Program::KubeProxy, 1),
                ("hyperkube", "proxy" | "kube-proxy") => (Program::KubeProxy, 2),
                ("kube2iam", _) => (Program::Kube2iam, 1),
                ("kiam", "agent") => (Program::Kiam, 2),
                ("agent", _) if image == "kiam" => (Program::Kiam, 1),
                _ => return None,
            };
            Some(Found { program, arguments: line[start + length..].to_vec(), is_in_script })
        })
    })
}

/// Every word of a container whose program is unknown, and whether they come from a script.
pub fn all_words(container: &Value) -> (Vec<String>, bool) {
    let (lines, is_in_script) = command_lines(container);
    (lines.concat(), is_in_script)
}

pub fn variable<'a>(container: &'a Value, name: &str) -> Option<&'a Value> {
    items(&container["env"]).iter().rfind(|entry| entry["name"] == name)
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn words(container: &Value) -> Vec<String> {
    let words = items(&container["command"]).iter().chain(items(&container["args"]));
    words.map(|word| expand(text(word), "$(", ')', container)).collect()
}

fn command_lines(container: &Value) -> (Vec<Vec<String>>, bool) {
    let words = words(container);
    let takes_script = |word: &String| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
    let is_shell = words.first().is_some_and(|word| SHELLS.contains(&base_name(word)));
    let script = words.iter().skip_while(|word| !takes_script(word)).find(|word| !word.starts_with('-'));
    match script.filter(|_| is_shell) {
        Some(script) => (split_script(&expand(script, "${", '}', container)), true),
        None => (vec![words], false),
    }
}

/// Replaces each reference to a variable that has a literal value.
fn expand(word: &str, open: &str, close: char, container: &Value) -> String {
    let mut pieces = word.split(open);
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let known = piece
            .split_once(close)
            .filter(|_| !expanded.ends_with('$') && expanded.len() < LONGEST_WORD)
            .and_then(|(name, rest)| Some([variable(container, name)?["value"].as_str()?, rest]));
        expanded.extend(known.unwrap_or([open, piece]));
    }
    expanded
}

/// The simple commands of a script, with quotes and redirections removed. Nothing is evaluated.
fn split_script(script: &str) -> Vec<Vec<String>> {
    let mut lines = Lines::default();
    let mut rest = script.chars().peekable();
    let mut quote = None;
    while let Some(character) = rest.next() {
        match (quote, character) {
            (Some(open), _) if open == character => quote = None,
            (Some('\''), _) => lines.push(character),
            (_, '\\') => lines.word.extend(rest.next().filter(|next| *next != '\n')),
            (_, '`') => {
                let inner: String = rest.by_ref().take_while(|next| *next != '`').collect();
                lines.word.extend(["`", &inner, "`"]);
            }
            (_, '$') if rest.peek() == Some(&'(') => {
                lines.push('$');
                let mut depth = 0;
                for inner in rest.by_ref() {
                    lines.push(inner);
                    depth += i32::from(inner == '(') - i32::from(inner == ')');
                    if depth == 0 {
                        break;
                    }
                }
            }
            (Some(_), _) => lines.push(character),
            (None, '\'' | '"') => (quote, lines.is_quoted) = (Some(character), true),
            (None, '#') if lines.word.is_empty() => while rest.next_if(|next| *next != '\n').is_some() {},
            (None, '<' | '>') => {
                if lines.word.bytes().all(|byte| byte.is_ascii_digit()) {
                    lines.word.clear();
                }
                lines.end_word();
                while rest.next_if(|next| "<>&".contains(*next)).is_some() {}
                lines.is_redirection = true;
            }
            (None, '\n' | ';' | '&' | '|' | '(' | ')') => lines.end_line(),
            (None, ' ' | '\t' | '\r') => lines.end_word(),
            (None, _) => lines.push(character),
        }
    }
    lines.end_line();
    lines.done
}

#[derive(Default)]
struct Lines {
    done: Vec<Vec<String>>,
    line: Vec<String>,
    word: String,
    /// The word counts even if it is empty.
    is_quoted: bool,
    /// The word names a file to redirect to.
    is_redirection: bool,
}

impl Lines {
    fn push(&mut self, character: char) {
        self.word.push(character);
    }

    fn end_word(&mut self) {
        let word = std::mem::take(&mut self.word);
        let is_word = std::mem::take(&mut self.is_quoted) || !word.is_empty();
        if is_word && !std::mem::take(&mut self.is_redirection) {
            self.line.push(word);
        }
    }

    fn end_line(&mut self) {
        self.end_word();
        if !self.line.is_empty() {
            self.done.push(std::mem::take(&mut self.line));
        }
    }
}
