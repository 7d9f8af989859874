//! What the providers of a user are doing.

use winverbs_abi::{EntryKind, OverviewEntry, OverviewList, Status};
use winverbs_framework::network::Network;
use winverbs_framework::{Opener, Platform, Session};

use crate::ioctl::dispatch::{Entries, List};
use crate::ioctl::objects::{Object, Objects};
use crate::{Driver, Provider};

impl<P: Platform> Driver<P> {
    /// Describes every provider, as [`OverviewList`] does for a privileged caller.
    pub fn overview(&self, add: &mut dyn FnMut(&OverviewEntry)) {
        self.engine.report_counts();
        self.for_each_provider(|objects, opener| self.describe(objects, opener, add));
    }

    fn describe(&self, objects: &Objects<P>, opener: &Opener, add: &mut dyn FnMut(&OverviewEntry)) {
        let mut provider = OverviewEntry::new(EntryKind::Provider, self.engine.counters.values());
        (provider.process, provider.name) = (opener.process, opener.program);
        provider.instance = self.engine.host.network().instance();
        add(&provider);
        objects.for_each(|_, object| match object {
            Object::Qp(qp) => add(&qp.describe()),
            Object::Endpoint(endpoint) => {
                endpoint.describe_listener(&self.engine).iter().for_each(&mut *add)
            }
            _ => {}
        });
    }
}

impl<P: Platform> List<P> for OverviewList {
    fn list(self, provider: &Provider<P>, entries: &mut Entries<'_, Self>) -> Result<(), Status> {
        let (driver, user) = (&provider.driver, provider.session().opener().user);
        driver.engine.report_counts();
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
