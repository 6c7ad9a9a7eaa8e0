//! Rewrites docs/settings.md from the chart's values.yaml.

fn main() -> std::io::Result<()> {
    let page = lastcall_tests::repository().join("docs/settings.md");
    std::fs::write(page, lastcall_tests::settings_page())
}
