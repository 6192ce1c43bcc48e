//! The GPUs that a plan left out, with each reason and each fix given once.

use crate::cli::ui::wrap;
use crate::resolve::Rejected;
use crate::util::text;

/// Lists the reasons, grouped by their fix. `names_clouds` is for a plan that considered more than one cloud.
pub fn describe(rejected: &[Rejected], names_clouds: bool, width: Option<usize>) -> String {
    let mut lines = vec!["Left out:".to_owned()];
    // Reasons and fixes mention their GPU, so they are compared without its name.
    for same_fix in group_by(rejected, |one| one.fix.replace(&one.gpu, "")) {
        let fix = &same_fix[0].fix;
        for same_reason in
            group_by(same_fix.iter().copied(), |one| one.reason.replace(&one.gpu, ""))
        {
            lines.push(wrap::labelled("  - ", &sentence(&same_reason, names_clouds), width));
        }
        if !fix.is_empty() {
            lines.push(wrap::labelled("    fix: ", fix, width));
        }
    }
    lines.join("\n")
}

/// The reason for the first GPU, followed by the names of the others.
fn sentence(same_reason: &[&Rejected], names_clouds: bool) -> String {
    let label = |one: &Rejected| match one.cloud {
        Some(cloud) if names_clouds => format!("{} ({cloud})", one.gpu),
        _ => one.gpu.clone(),
    };
    let first = same_reason[0];
    let mut sentence = if first.reason.contains(&label(first)) {
        format!("{}.", first.reason)
    } else {
        format!("{}: {}.", label(first), first.reason)
    };
    if same_reason.len() > 1 {
        let others = text::join(same_reason[1..].iter().copied().map(label), ", ");
        sentence += &format!(" The same for {others}.");
    }
    sentence
}

/// Groups items with equal keys. The groups keep the order of their first items.
fn group_by<'a>(
    items: impl IntoIterator<Item = &'a Rejected>,
    key: impl Fn(&Rejected) -> String,
) -> Vec<Vec<&'a Rejected>> {
    let mut groups: Vec<Vec<&Rejected>> = Vec::new();
    for item in items {
        match groups.iter_mut().find(|group| key(group[0]) == key(item)) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::Cause;

    #[test]
    fn equal_reasons_and_equal_fixes_are_given_once() {
        let rejected = [
            ("L4", "L4 has 24 GB", "lower --min-vram"),
            ("MI300X", "it does not run CUDA", "choose an NVIDIA GPU"),
            ("A4000", "A4000 has 16 GB", "lower --min-vram"),
            ("A5000", "A5000 has 24 GB", "lower --min-vram"),
        ]
        .map(|(gpu, reason, fix)| Rejected {
            gpu: gpu.into(),
            cloud: None,
            cause: Cause::TooLittleMemory,
            reason: reason.into(),
            fix: fix.into(),
        });
        let expected = [
            "Left out:",
            "  - L4 has 24 GB. The same for A5000.",
            "  - A4000 has 16 GB.",
            "    fix: lower --min-vram",
            "  - MI300X: it does not run CUDA.",
            "    fix: choose an NVIDIA GPU",
        ];
        assert_eq!(describe(&rejected, false, None), expected.join("\n"));
    }
}
