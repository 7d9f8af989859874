#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| winverbs_fuzz::ioctls::run(data));
