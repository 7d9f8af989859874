//! Waiting for the program, so that it behaves as if it had this process.

use std::io;
use std::process::{Command, ExitStatus};

#[cfg(unix)]
pub(super) fn wait_for(command: &mut Command) -> io::Result<ExitStatus> {
    use std::os::unix::process::CommandExt;
    use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

    static CHILD: AtomicI32 = AtomicI32::new(0);

    extern "C" fn pass_on(signal: i32, about: &libc::siginfo_t, _: *mut ()) {
        // What the terminal sends, the program gets by itself.
        if about.si_code != libc::SI_KERNEL {
            // SAFETY: the call takes no memory.
            unsafe { libc::kill(CHILD.load(Relaxed), signal) };
        }
    }

    // SAFETY: the call takes no memory, and is allowed after a fork.
    let die_with_us = || match unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    // SAFETY: as above.
    let mut child = unsafe { command.pre_exec(die_with_us) }.spawn()?;
    CHILD.store(child.id() as i32, Relaxed);
    for signal in
        [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2]
    {
        // SAFETY: all zeros are a valid action, and the handler makes only a call that handlers may.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) =
                (pass_on as *const () as usize, libc::SA_SIGINFO);
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
    child.wait()
}

/// The console gives Ctrl-C to the program too, and that decides what it means.
#[cfg(windows)]
pub(super) fn wait_for(
    command: &mut Command,
    libraries: &std::path::Path,
) -> io::Result<ExitStatus> {
    crate::interrupt::install().map_err(|failure| io::Error::other(failure.message))?;
    super::preload::spawn(command, &libraries.join(winverbs_catalog::SHARED_LIBRARY))?.wait()
}

pub(super) fn end_with(status: ExitStatus) -> ! {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        // SAFETY: the calls take no memory. The first keeps our core from replacing the program's.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    std::process::exit(status.code().unwrap_or(1))
}
