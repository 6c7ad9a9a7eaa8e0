//! Prints a CRD for the chart: the clearances', or with the argument `record`, the record's.

fn main() {
    let of_record = std::env::args().any(|argument| argument == "record");
    let crd = if of_record { lastcall_api::record_crd() } else { lastcall_api::crd() };
    println!("{:#}", serde_json::json!(crd));
}
