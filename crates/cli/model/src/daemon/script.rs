//! Splits a shell script into its commands, without running anything.

/// The simple commands of a script, with quotes and redirections removed. Nothing is evaluated.
pub fn commands(script: &str) -> Vec<Vec<String>> {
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
    /// The word has quotes, so it is an argument even if it is empty.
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
