//! Prints the CRD for the chart.

fn main() {
    println!("{:#}", serde_json::json!(lastcall_api::crd()));
}
