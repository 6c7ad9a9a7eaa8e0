//! Rewrites docs/settings.md from the chart's values.yaml, and the README's table from the rules.

fn main() -> std::io::Result<()> {
    let root = lastcall_tests::repository();
    std::fs::write(root.join("docs/settings.md"), lastcall_tests::settings_page())?;
    std::fs::write(root.join("README.md"), lastcall_tests::readme())
}
