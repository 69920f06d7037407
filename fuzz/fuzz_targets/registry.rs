#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    covey_fuzz::registry(bytes);
});
