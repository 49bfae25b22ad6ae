//! The flags of a command that runs pods.

use model::{Image, Source};

/// Which image the pods run, and where.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Args {
    /// nodegate's image, for the pods that this runs [default: the one that is installed]
    #[arg(long, value_name = "REF", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub image: Option<String>,
    /// A Secret to pull that image with; may be repeated
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pub image_pull_secrets: Vec<String>,
    /// The namespace for those pods, which must allow the host's network [default: nodegate's, else kube-system]
    #[arg(short, long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub namespace: Option<String>,
}

impl Args {
    /// The flags, completed from the nodegate that is installed. `None` if neither names an image.
    pub fn image(&self, source: &Source) -> Result<Option<Image>, model::Error> {
        // With --image, the permission to list daemons is not needed.
        let installed =
            Image::installed(source).or_else(|error| self.image.as_ref().map(|_| None).ok_or(error))?;
        Ok(self.applied_to(installed))
    }

    /// `known`, with whatever the flags say instead.
    pub fn applied_to(&self, known: Option<Image>) -> Option<Image> {
        let mut image = known.or(self.image.as_deref().map(Image::named))?;
        image.name = self.image.clone().unwrap_or(image.name);
        image.namespace = self.namespace.clone().unwrap_or(image.namespace);
        if !self.image_pull_secrets.is_empty() {
            image.pull_secrets.clone_from(&self.image_pull_secrets);
        }
        Some(image)
    }
}
