//! Terminal output. It is coloured on a terminal, unless NO_COLOR is set.

use std::{fmt, io::Write};

use anstyle::AnsiColor;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use k8s_openapi::jiff::SignedDuration;

use crate::client::is_routine;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mark {
    Good,
    Waiting,
    Warning,
    Bad,
    Skipped,
}

impl fmt::Display for Mark {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, colour) = match self {
            Self::Good => ('✓', AnsiColor::Green),
            Self::Waiting => ('…', AnsiColor::Cyan),
            Self::Warning => ('!', AnsiColor::Yellow),
            Self::Bad => ('✗', AnsiColor::Red),
            Self::Skipped => ('-', AnsiColor::BrightBlack),
        };
        let style = colour.on_default();
        write!(out, "{style}{sign}{style:#}")
    }
}

/// Replaces control characters, because a message may quote a tenant's log, which could contain escape sequences.
pub fn sanitize(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn print(text: &str) -> anyhow::Result<()> {
    write(anstream::stdout(), text)
}

/// Prints the text unchanged, whereas [`print()`] may strip colours.
pub fn print_data(text: &str) -> anyhow::Result<()> {
    write(std::io::stdout(), text)
}

/// Ignores a broken pipe, which only means that a reader such as `head` has finished.
fn write(mut out: impl Write, text: &str) -> anyhow::Result<()> {
    match out.write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints progress and hints to standard error, so that they stay out of piped output.
pub fn tell(text: impl fmt::Display) {
    writeln!(anstream::stderr(), "{text}").ok();
}

/// Prints the warning, and fails unless the user types `name`.
pub fn confirm(name: &str, warning: &str) -> anyhow::Result<()> {
    tell(format!("{warning} Type {name} to continue:"));
    let answer = std::io::stdin().lines().next().transpose()?;
    anyhow::ensure!(answer.is_some_and(|line| line.trim() == name), "cancelled; nothing was changed");
    Ok(())
}

/// Pads all but the last cell of each row.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |cell: &String| anstream::adapter::strip_str(cell).to_string().chars().count();
    let widest = |column: usize| rows.iter().filter(|row| column + 1 < row.len()).map(|row| width(&row[column])).max();
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns).map(|column| widest(column).unwrap_or(0)).collect();
    let line = |row: &Vec<String>| {
        let padded =
            |(cell, room): (&String, &usize)| format!("{cell}{}", " ".repeat(room.saturating_sub(width(cell))));
        format!("{}\n", row.iter().zip(&widths).map(padded).collect::<Vec<_>>().join("   ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// Formats a duration in the largest unit that gives a number of at least two.
pub fn short_duration(duration: SignedDuration) -> String {
    let seconds = duration.as_secs().max(0);
    let units = [(365 * 86_400, 'y'), (86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / length)
}

pub fn mark(condition: &Condition) -> Mark {
    match condition.status.as_str() {
        "True" => Mark::Good,
        "Unknown" if condition.reason == crate::client::NO_OPERATOR => Mark::Bad,
        "Unknown" => Mark::Skipped,
        _ if ["Asleep", "BackupsDisabled"].contains(&condition.reason.as_str()) => Mark::Skipped,
        // A first backup that fails has another reason, so this one only means that none has finished yet.
        _ if condition.type_ == "BackedUp" && condition.reason == "NoBackup" => Mark::Warning,
        _ if is_routine(&condition.reason) => Mark::Waiting,
        _ => Mark::Bad,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_their_colour() {
        let rows = [
            vec![format!("{} a", Mark::Good), "b".into()],
            vec!["cdefg".into(), "h".into()],
            vec!["a long title".into()],
        ];
        assert_eq!(anstream::adapter::strip_str(&table(&rows)).to_string(), "✓ a     b\ncdefg   h\na long title\n");
    }

    #[test]
    fn a_short_duration_has_one_unit() {
        let texts = [-5, 119, 120, 47 * 3600, 364 * 86_400, 3650 * 86_400]
            .map(|seconds| short_duration(SignedDuration::from_secs(seconds)));
        assert_eq!(texts, ["0s", "119s", "2m", "47h", "364d", "10y"]);
    }
}
