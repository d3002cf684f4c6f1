<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
         xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
         xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>org.flashattn</groupId>
    <artifactId>flashattn-parent</artifactId>
    <version>0.1.0-SNAPSHOT</version>
  </parent>

  <artifactId>flashattn-samples</artifactId>

  <name>flashattn samples</name>
  <description>Sample programs and the command line, in target/flashattn-samples.jar</description>

  <properties>
    <maven.install.skip>true</maven.install.skip>
    <maven.deploy.skip>true</maven.deploy.skip>
    <openblas.version>0.3.31-${javacpp.version}</openblas.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.flashattn</groupId>
      <artifactId>flashattn-platform</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>cuda</artifactId>
      <version>${cuda.version}</version>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>cuda</artifactId>
      <version>${cuda.version}</version>
      <classifier>${cuda.platform}</classifier>
    </dependency>
    <dependency>
      <groupId>info.picocli</groupId>
      <artifactId>picocli</artifactId>
      <version>4.7.7</version>
    </dependency>
    <dependency>
      <groupId>com.google.code.gson</groupId>
      <artifactId>gson</artifactId>
      <version>2.13.2</version>
    </dependency>

    <!-- Only for `generate`. These stay out of the jar, which finds them in generate-lib. -->
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>openblas</artifactId>
      <version>${openblas.version}</version>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>org.bytedeco</groupId>
      <artifactId>openblas</artifactId>
      <version>${openblas.version}</version>
      <classifier>${flashattn.platform}</classifier>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>ai.djl.huggingface</groupId>
      <artifactId>tokenizers</artifactId>
      <version>0.36.0</version>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>com.hubspot.jinjava</groupId>
      <artifactId>jinjava</artifactId>
      <version>2.8.4</version>
      <scope>provided</scope>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-nop</artifactId>
      <version>2.0.17</version>
      <scope>provided</scope>
    </dependency>

    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <scope>test</scope>
    </dependency>
    <dependency>
      <groupId>org.assertj</groupId>
      <artifactId>assertj-core</artifactId>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-dependency-plugin</artifactId>
        <executions>
          <execution>
            <id>generate-lib</id>
            <phase>prepare-package</phase>
            <goals>
              <goal>copy-dependencies</goal>
              <goal>build-classpath</goal>
            </goals>
            <configuration>
              <includeScope>provided</includeScope>
              <outputDirectory>${project.build.directory}/generate-lib</outputDirectory>
              <prefix>generate-lib</prefix>
              <pathSeparator>:</pathSeparator>
              <outputProperty>generate.jars</outputProperty>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <!-- A manifest separates jars by spaces, and Maven trims a pathSeparator that is one. -->
      <plugin>
        <groupId>org.codehaus.mojo</groupId>
        <artifactId>build-helper-maven-plugin</artifactId>
        <version>3.6.1</version>
        <executions>
          <execution>
            <phase>prepare-package</phase>
            <goals>
              <goal>regex-property</goal>
            </goals>
            <configuration>
              <name>generate.classpath</name>
              <value>${generate.jars}</value>
              <regex>jar:generate-lib</regex>
              <replacement>jar generate-lib</replacement>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-shade-plugin</artifactId>
        <executions>
          <execution>
            <goals>
              <goal>shade</goal>
            </goals>
            <configuration>
              <outputFile>${project.build.directory}/flashattn-samples.jar</outputFile>
              <createDependencyReducedPom>false</createDependencyReducedPom>
              <filters>
                <filter>
                  <artifact>*:*</artifact>
                  <excludes>
                    <exclude>META-INF/MANIFEST.MF</exclude>
                    <exclude>META-INF/maven/**/pom.xml</exclude>
                    <exclude>META-INF/native-image/**</exclude>
                    <exclude>META-INF/versions/9/**</exclude>
                    <exclude>**/module-info.class</exclude>
                  </excludes>
                </filter>
                <!-- Of JavaCPP's native libraries, only this system's. -->
                <filter>
                  <artifact>org.bytedeco:javacpp</artifact>
                  <includes>
                    <include>**/*.class</include>
                    <include>**/*.properties</include>
                    <include>**/${flashattn.platform}/*</include>
                  </includes>
                </filter>
                <!-- Of the CUDA presets, only the runtime. -->
                <filter>
                  <artifact>org.bytedeco:cuda</artifact>
                  <includes>
                    <include>org/bytedeco/cuda/cudart/**</include>
                    <include>org/bytedeco/cuda/*/cudart*.class</include>
                    <include>org/bytedeco/cuda/*/*jnicudart.*</include>
                    <!-- JavaCPP warns unless it finds the presets' version. -->
                    <include>META-INF/maven/org.bytedeco/cuda/pom.properties</include>
                  </includes>
                </filter>
              </filters>
              <transformers>
                <transformer implementation="org.apache.maven.plugins.shade.resource.ManifestResourceTransformer">
                  <mainClass>org.flashattn.samples.Main</mainClass>
                  <manifestEntries>
                    <Implementation-Version>${project.version}</Implementation-Version>
                    <Class-Path>${generate.classpath}</Class-Path>
                    <Multi-Release>true</Multi-Release>
                    <Enable-Native-Access>ALL-UNNAMED</Enable-Native-Access>
                  </manifestEntries>
                </transformer>
              </transformers>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
