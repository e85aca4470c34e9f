//! The HTML report: one file, whose script draws the data that is in it.

use serde_json::json;

use super::Report;

pub(super) fn render(report: &Report) -> String {
    let median_runs: Vec<_> = report
        .sections
        .iter()
        .map(|section| &report.runs[section.median_run].steps)
        .collect();
    // Only a `<` can end the element, and JSON has one only inside a string.
    let data = json!({"report": report, "medianRuns": median_runs})
        .to_string()
        .replace('<', "\\u003c");
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>schwann profile</title>
<style>{}</style>
<body>
<noscript>This report needs JavaScript.</noscript>
<script id="data" type="application/json">{data}</script>
<script>{}</script>
</html>
"#,
        include_str!("html.css"),
        include_str!("html.js")
    )
}
