//! A backup's file name, which alone says whose it is and when it was taken. A file of any other name is never deleted.

use std::fmt;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::kubeadm::pki::ID_BYTES;

const TIME: &str = "%Y%m%dT%H%M%SZ";
const ENDING: &str = ".tar.age";

/// The backups of one cluster. A cluster that is made again under its name has another id, and so another series.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    pub cluster: String,
    pub id: String,
}

impl Series {
    #[cfg(test)]
    pub fn new(cluster: &str, authority: &str) -> Self {
        Self { cluster: cluster.to_owned(), id: crate::kubeadm::pki::authority_id(authority) }
    }

    pub fn at(&self, time: Timestamp) -> BackupName {
        BackupName { taken: Timestamp::from_second(time.as_second()).unwrap_or(time), series: self.clone() }
    }
}

/// Names are ordered by the time of the backup.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BackupName {
    pub taken: Timestamp,
    pub series: Series,
}

impl BackupName {
    pub fn parse(file: &str) -> Option<Self> {
        let (rest, time) = file.strip_suffix(ENDING)?.rsplit_once('-')?;
        let (cluster, id) = rest.rsplit_once('-')?;
        let taken = TimeZone::UTC.to_timestamp(DateTime::strptime(TIME, time).ok()?).ok()?;
        let name = Self { taken, series: Series { cluster: cluster.to_owned(), id: id.to_owned() } };
        (hex::decode(id).ok()?.len() == ID_BYTES && name.to_string() == file).then_some(name)
    }
}

impl fmt::Display for BackupName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}{ENDING}", self.series.cluster, self.series.id, self.taken.strftime(TIME))
    }
}
