//! Where the exports lead that we do not support. Each ignores its arguments.

use std::ffi::c_int;

use crate::call::{minus_one_if, or_errno, or_null};
use crate::errno::Errno;
use crate::pointer::Ref;

#[unsafe(no_mangle)]
extern "C" fn winverbs_do_nothing() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_fail_with_errno() -> c_int {
    or_errno(|| Err(Errno::UNSUPPORTED))
}

#[unsafe(no_mangle)]
extern "C" fn winverbs_fail_with_null() -> Ref<()> {
    or_null(|| Err(Errno::UNSUPPORTED))
}

/// As wide as the widest result of its callers, which is `ssize_t`.
#[unsafe(no_mangle)]
extern "C" fn winverbs_fail_with_minus_one() -> isize {
    minus_one_if(Err(Errno::UNSUPPORTED)) as isize
}
