//! What the providers of a user are doing.

use winverbs_abi::{EntryKind, OverviewEntry, OverviewList, Status};
use winverbs_framework::network::Network;
use winverbs_framework::{Opener, Platform, Session};

use crate::ioctl::dispatch::{Entries, List};
use crate::ioctl::objects::{Object, Objects};
use crate::{Driver, Provider};

const _: () = assert!(winverbs_abi::Counter::COUNT <= 32, "an entry has room for 32 counters");

pub(crate) fn entry(kind: EntryKind, counters: impl Iterator<Item = u64>) -> OverviewEntry {
    let mut entry = OverviewEntry { kind: kind as u8, ..OverviewEntry::default() };
    entry.counters.iter_mut().zip(counters).for_each(|(to, value)| *to = value);
    entry
}

impl<P: Platform> Driver<P> {
    /// Describes every provider, as [`OverviewList`] does for a privileged caller.
    pub fn overview(&self, add: &mut dyn FnMut(&OverviewEntry)) {
        self.for_each_provider(|objects, opener| self.describe(objects, opener, add));
    }

    fn describe(&self, objects: &Objects<P>, opener: &Opener, add: &mut dyn FnMut(&OverviewEntry)) {
        let mut provider = entry(EntryKind::Provider, self.counters.values());
        (provider.process, provider.name) = (opener.process, opener.program);
        provider.instance = self.host.network().instance();
        add(&provider);
        objects.for_each(|_, object| match object {
            Object::Qp(qp) => add(&qp.describe()),
            Object::Endpoint(endpoint) => {
                endpoint.describe_listener(self).iter().for_each(&mut *add)
            }
            _ => {}
        });
    }
}

impl<P: Platform> List<P> for OverviewList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        let (driver, user) = (&provider.driver, provider.session().opener().user);
        driver.for_each_provider(|objects, opener| {
            if provider.is_privileged || opener.user == user {
                driver.describe(objects, opener, &mut |entry| {
                    entries.extend(core::iter::once(*entry))
                });
            }
        });
        Ok(())
    }
}
